-- Leases each key that has no value under its tag. Only the start of a value is read, as rows can be large.
-- ARGV: each key's tag, then the lease, its TTL, and a content that counts as a miss.

---@type string, string, string
local lease, ttl, miss_content = unpack(ARGV, #KEYS + 1, #KEYS + 3)

for index, key in ipairs(KEYS) do
  ---@type string
  local tag = ARGV[index]
  ---@type string
  local prefix = redis.call("GETRANGE", key, 0, #tag + #miss_content)
  if prefix:sub(1, #tag) ~= tag or prefix == tag .. miss_content then
    redis.call("SET", key, tag .. lease, "PX", ttl)
  end
end

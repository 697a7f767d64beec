-- Stores each value whose key still has its lease. ARGV holds a lease, a value and a TTL per key.

for index, key in ipairs(KEYS) do
  ---@type string, string, string
  local lease, value, ttl = unpack(ARGV, 3 * index - 2, 3 * index)
  if redis.call("GETRANGE", key, 0, #lease) == lease then
    redis.call("SET", key, value, "PX", ttl)
  end
end

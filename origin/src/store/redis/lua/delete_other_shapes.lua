-- Deletes each key whose value is under none of the tags in ARGV, which all have one length.

---@type table<string, boolean>
local is_listed = {}
for _, tag in ipairs(ARGV) do
  is_listed[tag] = true
end
for _, key in ipairs(KEYS) do
  ---@type string
  local tag = redis.call("GETRANGE", key, 0, #ARGV[1] - 1)
  if tag ~= "" and not is_listed[tag] then
    redis.call("DEL", key)
  end
end

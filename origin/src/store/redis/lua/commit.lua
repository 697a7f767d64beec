-- Runs the leader's commands and replaces its state, if it has the lock and the expected revision.
-- KEYS: the three named below, the keys that must exist, then the other keys of the commands.
-- ARGV: three arguments named below, then each command, preceded by its length.

---@type string, string, string
local lock, state, unfinished_state = unpack(KEYS, 1, 3)
---@type string, string, string
local leader, expected_revision, required_key_count = unpack(ARGV, 1, 3)

if redis.call("GET", lock) ~= leader then
  return { "lock_lost", "" }
end
local revision = redis.call("HGET", state, "latest")
if (revision or "") ~= expected_revision then
  return { "revision_mismatch", "" }
end
for index = 4, 3 + tonumber(required_key_count) do
  if redis.call("EXISTS", KEYS[index]) == 0 then
    return { "missing", KEYS[index] }
  end
end

-- Lua doesn't roll back. If a command fails, the state stays deleted and everything is rebuilt.
-- After a first write, a script may continue in a Redis that is out of memory.
if revision then
  redis.call("RENAME", state, unfinished_state)
else
  redis.call("DEL", unfinished_state)
end

---@type integer
local offset = 4
while offset <= #ARGV do
  local last = offset + assert(tonumber(ARGV[offset]))
  local reply = redis.call(unpack(ARGV, offset + 1, last))
  -- RedisBloom reports a full filter inside its reply: as an error, or as -1.
  for _, element in ipairs(type(reply) == "table" and reply or {}) do
    if element == -1 or type(element) == "table" then
      return redis.error_reply(ARGV[offset + 1] .. " refused an item")
    end
  end
  offset = last + 1
end

redis.call("RENAME", unfinished_state, state)
return { "done", "" }

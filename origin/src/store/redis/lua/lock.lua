-- Acquires, renews or, with a TTL of 0, releases the leader's lock. Returns 1 to its holder.

---@type string, string, string
local lock, leader, ttl = KEYS[1], ARGV[1], ARGV[2]

---@type string|false
local holder = redis.call("GET", lock)
if holder == leader then
  return redis.call("PEXPIRE", lock, ttl)
end
if holder or ttl == "0" then
  return 0
end
-- After a first write, a script may continue in a Redis that is out of memory.
redis.call("DEL", lock)
redis.call("SET", lock, leader, "PX", ttl)
return 1

-- Runs the command in ARGV on KEYS[2]. A Redis that is out of memory lets a script continue after a
-- first write, and treats `PERSIST` as a write that needs no memory. KEYS[1] never has a TTL.

redis.call("PERSIST", KEYS[1])
return redis.call(unpack(ARGV))

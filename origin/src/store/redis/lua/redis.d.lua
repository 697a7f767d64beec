---@meta
-- What Redis gives a script. Only the type checker reads this.

---@type string[]
KEYS = {}

---@type string[]
ARGV = {}

redis = {}

---@param command string
---@param ... string|integer
---@return any
function redis.call(command, ...) end

---@param message string
---@return table
function redis.error_reply(message) end

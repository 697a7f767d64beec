---@meta
-- The globals that wrk provides to a script. Only the type checker reads this.

wrk = {}

---@type table<string, string>
wrk.headers = {}

---@param method string
---@param path string
---@return string
function wrk.format(method, path) end

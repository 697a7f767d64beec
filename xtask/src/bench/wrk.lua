-- Requests the paths in a file round-robin, and prints one line of results.
-- The file is the argument. REST in the environment is a delay in milliseconds before each request.
-- For the check route, a space and the target to check follow each path.

---@type string[]
local requests = {}
---@type integer
local index = 0

---@param arguments string[]
function init(arguments)
  for line in io.lines(arguments[1]) do
    local route, target = line:match("^(%S+) (%S+)$")
    if target then
      wrk.headers["X-Forwarded-Method"] = "GET"
      wrk.headers["X-Forwarded-Uri"] = target
    end
    requests[#requests + 1] = wrk.format("GET", route or line)
  end
end

---@return string
function request()
  index = index % #requests + 1
  return requests[index]
end

---@type number?
local delay_millis = tonumber(os.getenv("REST"))
---@type (fun(): number)?
delay = delay_millis and function()
  return delay_millis
end

---@param summary { requests: integer, duration: integer, errors: table<string, integer> }
---@param latency { percentile: fun(self: any, percent: number): integer }
function done(summary, latency)
  local errors = summary.errors
  local socket_errors = errors.connect + errors.read + errors.write + errors.timeout
  print("result", summary.requests, summary.duration, latency:percentile(99), errors.status, socket_errors)
end

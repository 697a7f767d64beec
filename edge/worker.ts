// The Worker's entry point.
import { guardRequest } from "./guard.js";
import type { Env } from "./module.js";
import { serveRows } from "./rows.js";

export default {
  fetch: (request, env, ctx) =>
    env.UPSTREAM_URL ? guardRequest(request, env, ctx) : serveRows(request, env, ctx),
} satisfies ExportedHandler<Env>;

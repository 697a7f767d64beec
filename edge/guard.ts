// The Worker in front of a guarded application. Forwarding a request never depends on the WASM module.
import * as gate from "./build/gate.js";
import {
  buildResponse,
  configure,
  type Env,
  type Observe,
  type Reply,
  resetModule,
  type Wait,
} from "./module.js";

type Action = Reply | Wait | Observe;

/** The application's scheme and host, once validated. */
let upstream: string | undefined;
let hasWarned = false;

export function guardRequest(
  request: Request,
  env: Env,
  ctx: ExecutionContext,
): Response | Promise<Response> {
  upstream ??= parseUpstreamOrigin(env.UPSTREAM_URL ?? "");
  if (!upstream)
    return buildErrorResponse(503, "UPSTREAM_URL must be a scheme and a host, as in https://app.example.com");
  const arrivedAt = Date.now();
  const action = decide(request, env, ctx, arrivedAt, arrivedAt);
  if (!action) return forwardRequest(request);
  return action.kind === "reply"
    ? buildResponse(action)
    : executeAction(action, request, env, ctx, arrivedAt);
}

/** Rejects a URL with a path, because a request could escape it with `..`. */
function parseUpstreamOrigin(text: string): string | undefined {
  const url = URL.parse(text);
  return url && /^https?:$/.test(url.protocol) && url.href === `${url.origin}/` ? url.origin : undefined;
}

/** Calls into the module. Returns `undefined` if the module can't be configured, or traps. */
function tryModuleCall<T>(env: Env, call: () => T): T | undefined {
  try {
    const refusal = configure(env);
    if (!refusal) return call();
    if (!hasWarned) console.warn(`every request is passed on unchecked: ${refusal.body}`);
    hasWarned = true;
  } catch (error) {
    resetModule(error);
  }
  return undefined;
}

function decide(
  request: Request,
  env: Env,
  ctx: ExecutionContext,
  arrivedAt: number,
  now: number,
  syncsStarted?: number,
): Action | undefined {
  return tryModuleCall(env, () =>
    gate.decide_guarded(request.method, request.url, request, ctx, arrivedAt, now, syncsStarted),
  );
}

async function executeAction(
  firstAction: Action,
  request: Request,
  env: Env,
  ctx: ExecutionContext,
  arrivedAt: number,
): Promise<Response> {
  let action: Action | undefined = firstAction;
  while (action?.kind === "wait") {
    await scheduler.wait(action.millis);
    action = decide(request, env, ctx, arrivedAt, Date.now(), action.begun);
  }
  if (action?.kind === "reply") return buildResponse(action);
  const response = await forwardRequest(request);
  const template = action?.guard;
  if (template) tryModuleCall(env, () => gate.observe_status(template, response.status));
  return response;
}

/** With the request as its options, `fetch` keeps the method, headers and body, and follows no redirect. */
function forwardRequest(request: Request): Promise<Response> {
  const { url } = request;
  const target = url.slice(url.indexOf("/", "https://".length));
  return fetch(upstream + target, request).catch(buildBadGateway);
}

const buildBadGateway = (): Response => buildErrorResponse(502, "the application did not answer");

const buildErrorResponse = (status: number, reason: string): Response =>
  new Response(`${reason}\n`, { status, headers: { "cache-control": "no-store" } });

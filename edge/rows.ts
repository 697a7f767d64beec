// The Worker in front of the origin's rows.
import * as gate from "./build/gate.js";
import {
  buildResponse,
  configure,
  type Env,
  type Forward,
  type Reply,
  resetModule,
  type Wait,
} from "./module.js";

type Action = Reply | Wait | Forward;

/** Longer than the origin's own request timeout. */
const FORWARD_TIMEOUT_MS = 6000;
const MAX_PERIOD_SECONDS = 60;

const getClientAddress = (headers: Headers): string => headers.get("cf-connecting-ip") ?? "";

export function serveRows(request: Request, env: Env, ctx: ExecutionContext): Response | Promise<Response> {
  try {
    const refusal = configure(env);
    if (refusal) return buildResponse(refusal);
    return env.RATE_LIMITER
      ? serveWithRateLimiter(request, env, ctx).catch(recoverFromTrap)
      : serve(request, ctx);
  } catch (error) {
    return recoverFromTrap(error);
  }
}

/** Decides on a request. A retry after a `Wait` passes that action's `begun` as `syncsStarted`. */
type Decide = (now: number, syncsStarted?: number) => Action;

function serve(request: Request, ctx: ExecutionContext): Response | Promise<Response> {
  // Each of these is a call into the runtime, so they are read once.
  const { method, url, headers } = request;
  const [address, arrivedAt] = [getClientAddress(headers), Date.now()];
  const decide: Decide = (now, syncsStarted) =>
    gate.decide(method, url, address, headers, ctx, arrivedAt, now, syncsStarted);
  const action = decide(arrivedAt);
  return action.kind === "reply" ? buildResponse(action) : executeAction(action, decide, request, arrivedAt);
}

async function executeAction(
  action: Action,
  decide: Decide,
  request: Request,
  arrivedAt: number,
): Promise<Response> {
  try {
    while (action.kind === "wait") {
      await scheduler.wait(action.millis);
      action = decide(Date.now(), action.begun);
    }
    if (action.kind === "reply") return buildResponse(action);
    const { url, method, headers } = action;
    const signal = AbortSignal.timeout(FORWARD_TIMEOUT_MS);
    // A redirect would leak the secret, and a Cache Rule of the zone could cache a 404.
    const init: RequestInit = { method, headers, signal, redirect: "manual", cache: "no-store" };
    const response = await fetch(url, init).catch(() => undefined);
    // The module needs no single-row 200, but does need a batch's, whose keys may all be absent.
    if (response?.status === 200 && !url.includes("?")) return response;
    const answeredBy = response?.headers.get("cache-status");
    const id = headers["x-request-id"];
    const refusal: Reply | undefined = gate.check_response(
      request,
      id,
      response?.status,
      answeredBy,
      arrivedAt,
    );
    return refusal ? buildResponse(refusal) : (response as Response);
  } catch (error) {
    return recoverFromTrap(error);
  }
}

async function serveWithRateLimiter(request: Request, env: Env, ctx: ExecutionContext): Promise<Response> {
  const key = gate.get_binding_key(getClientAddress(request.headers));
  const outcome =
    key === undefined ? undefined : await env.RATE_LIMITER?.limit({ key }).catch(() => undefined);
  if (outcome?.success !== false) return serve(request, ctx);
  return buildResponse(gate.build_binding_refusal(request, env.RATE_LIMITER_PERIOD ?? MAX_PERIOD_SECONDS));
}

function recoverFromTrap(error: unknown): Response {
  resetModule(error);
  return buildResponse(gate.build_failure_reply());
}

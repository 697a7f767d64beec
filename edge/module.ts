// Configures and resets the WASM module, and declares the actions that it returns.
import * as gate from "./build/gate.js";
import module from "./build/gate_bg.wasm";

export interface Env {
  ORIGIN_URL?: string;
  EDGE_SECRET?: string;
  UPSTREAM_URL?: string;
  RATE_LIMITER?: RateLimit;
  RATE_LIMITER_PERIOD?: number;
}

// These mirror `Action` in `src/action.rs`.
export type Reply = {
  kind: "reply";
  body: string | null;
  status: number;
  headers: Record<string, string>;
  init?: ResponseInit;
};
/** `begun` is the number of syncs started before the request arrived. */
export type Wait = { kind: "wait"; millis: number; begun: number };
export type Forward = { kind: "forward"; url: string; method: string; headers: Record<string, string> };
export type Observe = { kind: "observe"; guard: string };

gate.initSync({ module });
let isConfigured = false;

/** Configures the isolate on first use. Returns an error reply if `env` is invalid. */
export function configure(env: Env): Reply | undefined {
  if (isConfigured) return undefined;
  const [seed] = crypto.getRandomValues(new BigUint64Array(1));
  const refusal: Reply | undefined = gate.configure(env.ORIGIN_URL, env.EDGE_SECRET, seed);
  isConfigured = !refusal;
  return refusal;
}

/** A trap leaves the module's state inconsistent, so the isolate restarts cold. */
export function resetModule(error: unknown): void {
  console.error(error);
  gate.__wbg_reset_state();
  isConfigured = false;
}

export function buildResponse(reply: Reply): Response {
  // The module returns the same reply object repeatedly, and copying `Headers` is faster than parsing them.
  reply.init ??= { status: reply.status, headers: new Headers(reply.headers) };
  return new Response(reply.body, reply.init);
}

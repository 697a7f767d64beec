// A Worker that only forwards requests to ORIGIN_URL.
export default {
  /** @type {(request: Request, env: { ORIGIN_URL: string }) => Promise<Response>} */
  fetch: (request, env) =>
    fetch(env.ORIGIN_URL + request.url.slice(request.url.indexOf("/", "https://".length)), request),
};

// Polls the origin once a second, and marks the page as stale when a poll fails.

import { drawChart, getSeriesRates } from "./chart.js";
import { findElement, renderCell } from "./dom.js";
import { formatTimeOfDay } from "./format.js";
import { showTables } from "./tables.js";
import { showHealth, showLastFlood, showTraffic } from "./tiles.js";

const HOUR_SECONDS = 3_600;
/** Seconds of history that are fetched again, since an origin may send that many late after a store outage. */
const OVERLAP_SECONDS = 300;
const TIMEOUT_MILLIS = 3_000;

const spanSelect = /** @type {HTMLSelectElement} */ (findElement("#span"));
/** @type {Map<number, number[]>} */
const history = new Map();
/**
 * The origin's time in the last response, and the browser's time when it arrived.
 * @type {{ now: number, at: number } | undefined}
 */
let lastResponse;
let isStale = false;

/** @param {string} suffix */
async function fetchJson(suffix) {
  // A relative URL would inherit the credentials in the page's URL, which `fetch` refuses.
  const url = location.origin + location.pathname + suffix;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MILLIS) }).catch(() => undefined);
  if (!response) throw new Error("the origin does not answer");
  if (response.status === 401) throw new Error("the token is no longer accepted; reload to sign in");
  if (!response.ok) throw new Error(`the origin answers with status ${response.status}`);
  return response.json();
}

async function refresh() {
  const since = lastResponse ? lastResponse.now - OVERLAP_SECONDS : 0;
  /** @type {[Status, Overview]} */
  const [status, overview] = await Promise.all([fetchJson(""), fetchJson(`/traffic/${since}`)]);
  for (const [at, answers] of overview.history) history.set(at, getSeriesRates(answers));
  for (const at of history.keys()) {
    if (at < overview.now - HOUR_SECONDS) history.delete(at);
  }
  if (!lastResponse && overview.last_flood) chooseSpan(overview.now - overview.last_flood.began);
  lastResponse = { now: overview.now, at: Date.now() / 1000 };
  showHealth(status, overview.origins);
  showTraffic(overview);
  showLastFlood(overview);
  showTables(status, overview);
}

/** @param {number} seconds How far back the chart should reach. */
function chooseSpan(seconds) {
  spanSelect.value =
    [...spanSelect.options].find(({ value }) => Number(value) > seconds)?.value ?? String(HOUR_SECONDS);
}

/** @param {string | undefined} reason Why the page is stale, if it is. */
function showStaleness(reason) {
  isStale = reason !== undefined;
  const since = lastResponse ? `Stale since ${formatTimeOfDay(lastResponse.at)}` : "No figures yet";
  renderCell(findElement("#stale"), isStale ? `${since}: ${reason}.` : "");
  findElement("#stale").toggleAttribute("hidden", !isStale);
  document.body.classList.toggle("stale", isStale);
  if (isStale) {
    renderCell(findElement("#health strong"), "Unknown");
    renderCell(findElement("#health p"), "");
  }
}

function draw() {
  if (!lastResponse) return;
  const staleSeconds = isStale ? Math.round(Date.now() / 1000 - lastResponse.at) : 0;
  drawChart(history, lastResponse.now + staleSeconds, Number(spanSelect.value));
}

spanSelect.addEventListener("change", draw);
addEventListener("resize", draw);
for (;;) {
  try {
    await refresh();
    showStaleness(undefined);
  } catch (error) {
    showStaleness(error instanceof Error ? error.message : String(error));
  }
  draw();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}

// The summary tiles: health, traffic, and the last flood.

import { getSeriesRates, SERIES, showLegend } from "./chart.js";
import { findElement, renderCell } from "./dom.js";
import { CONDITIONS, formatCount, formatDuration, formatPercent, formatTimeOfDay } from "./format.js";

const ROLES = { here: "is the leader", elsewhere: "follows the leader", nowhere: "sees no active leader" };
const STORES = { redis: "Redis", memory: "in-memory store" };

/**
 * @param {string} id
 * @param {Cell} headline
 * @param {string} detail
 */
function showTile(id, headline, detail) {
  renderCell(findElement(`#${id} strong`), headline);
  renderCell(findElement(`#${id} p`), detail);
}

/**
 * @param {Status} status
 * @param {number} origins
 */
export function showHealth({ version, healthy, faults, store, keeper: leader, lag_seconds }, origins) {
  const scope = origins > 1 ? `all ${origins} origins` : "this origin";
  renderCell(
    findElement("#about"),
    `${version} · ${STORES[store]} · this origin ${ROLES[leader]} · traffic of ${scope}`,
  );
  const causes = faults.map(({ cause, detail }) => `${cause}: ${detail}`.replaceAll("`", ""));
  showTile(
    "health",
    healthy ? ["Healthy", "good"] : ["Degraded", "bad"],
    causes.join("\n") || `replication lag ${formatDuration(lag_seconds)}`,
  );
}

/** @param {Overview} overview */
export function showTraffic({ total, resources }) {
  const { condition, all, passed_on, turned_away, shed, table_reads, table_misses } = total;
  const isAbnormal = condition !== "idle" && condition !== "normal";
  const affected = Object.keys(resources).filter(
    (name) => isAbnormal && resources[name].condition === condition,
  );
  const details = [`${formatCount(all)}/s`, `${formatCount(turned_away)}/s turned away`];
  if (passed_on) details.push(`${formatCount(passed_on)}/s passed on to the application`);
  if (shed) details.push(`${formatPercent(shed / all)} get 503`);
  showTile(
    "traffic",
    CONDITIONS[condition],
    (affected.length ? `on ${affected.join(", ")}\n` : "") + details.join(", "),
  );

  const rates = getSeriesRates(total.answers);
  const topIndex = rates.indexOf(Math.max(...rates));
  showTile(
    "stopper",
    rates[topIndex] ? SERIES[topIndex].label : "–",
    rates[topIndex] ? `${formatPercent(rates[topIndex] / (all - passed_on))} of answers` : "",
  );
  showTile(
    "database",
    [`${formatCount(table_reads)} reads/s`, condition === "flood_reaching_mysql" ? "bad" : ""],
    `${formatCount(table_misses)} absent keys/s reach it`,
  );
  showLegend(rates);
}

/** @param {Overview} overview */
export function showLastFlood({ now, last_flood: flood }) {
  if (!flood) return renderCell(findElement("#flood"), "No flood in the last hour.");
  const target = flood.resource ? ` on ${flood.resource}` : "";
  const when = flood.is_over
    ? `Last flood${target}: ${formatDuration(now - flood.ended)} ago, from ${formatTimeOfDay(flood.began)} for ${formatDuration(flood.ended + 1 - flood.began)}`
    : `Flood${target} since ${formatTimeOfDay(flood.began)}`;
  const depth = flood.reached_mysql ? "It reached MySQL" : "It did not reach MySQL";
  renderCell(findElement("#flood"), [
    `${when}, at up to ${formatCount(flood.peak)}/s. ${depth}.`,
    flood.reached_mysql ? "bad" : "warn",
  ]);
}

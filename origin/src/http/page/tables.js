// The tables: rates and filters by resource, the top lists, and the guards.

import { findElement, renderCell, showRows } from "./dom.js";
import { CONDITIONS, formatBytes, formatCount, formatDuration, formatPercent, sum } from "./format.js";

const TOP_ROWS = 10;
const OUTCOMES = ["passed", "unsure", "refused", "would_refuse", "disagreed"];
const EDGE_USE = { fits: "fits", too_large: "too large: forwards", private: "private" };

/**
 * @param {string} name
 * @param {Overview["resources"]} resources
 * @returns {Cell[]}
 */
function buildRatesRow(name, resources) {
  if (!Object.hasOwn(resources, name)) return [name, CONDITIONS.idle, ...Array(5).fill("0")];
  const { condition, all, turned_away, shed, table_reads, false_positives } = resources[name];
  return [
    name,
    CONDITIONS[condition],
    ...[all, turned_away, shed, table_reads, false_positives].map(formatCount),
  ];
}

/**
 * @param {Resource} resource
 * @param {number} now
 * @returns {Cell[]}
 */
function buildFilterRow(
  { name, protected: isProtected, refusal, filter, build, builds_finished, audit },
  now,
) {
  const details = filter
    ? [
        `${filter.kind} (${filter.store.replace("_", "")})`,
        formatCount(filter.keys),
        filter.kind === "exact" ? "–" : formatPercent(filter.fill),
        `${formatBytes(filter.snapshot_bytes)}, ${formatDuration(filter.snapshot_age_seconds)} old`,
        EDGE_USE[filter.edge],
      ]
    : ["none", "–", "–", "–", "forwards"];
  const progress = build
    ? `${formatPercent(build.scanned / Math.max(build.expected, build.scanned, 1))}: ${build.failure ?? build.reason}`
    : `${builds_finished} finished`;
  /** @type {Cell} */
  const state = isProtected ? ["protected", "good"] : [refusal ?? "unprotected", "bad"];
  return [name, state, ...details, progress, describeAudit(audit, now)];
}

/**
 * @param {Resource["audit"]} audit
 * @param {number} now
 * @returns {Cell}
 */
function describeAudit({ last_pass, mismatches }, now) {
  const age = last_pass ? `${formatDuration(Math.max(0, now - last_pass.finished_at))} ago` : "none yet";
  const total = mismatches.filter + mismatches.cache + mismatches.table;
  return total ? `${age}; ${formatCount(total)} repaired` : age;
}

/**
 * @param {Overview["guards"][number]} guard
 * @returns {Cell[]}
 */
function buildGuardRow({ template, resource, is_observing, requests }) {
  /** @type {Cell[]} */
  const counts = OUTCOMES.map((outcome) => {
    const total = sum(Object.values(requests).map((outcomes) => outcomes?.[outcome] ?? 0));
    return [formatCount(total), outcome === "disagreed" && total ? "bad" : ""];
  });
  return [template, resource, is_observing ? "observes" : "refuses", ...counts];
}

/**
 * @param {Status} status
 * @param {Overview} overview
 */
export function showTables({ resources, ignored_checks }, { resources: rates, top, guards, now }) {
  showRows(
    "#rates",
    resources.map(({ name }) => buildRatesRow(name, rates)),
  );
  showRows(
    "#clients",
    top.clients
      .slice(0, TOP_ROWS)
      .map(({ client, requests, misses, limited }) => [
        client,
        ...[requests, misses, limited].map(formatCount),
      ]),
  );
  showRows(
    "#keys",
    top.keys.slice(0, TOP_ROWS).map(({ resource, key, misses }) => [resource, key, formatCount(misses)]),
  );
  showRows(
    "#limited",
    top.limited
      .slice(0, TOP_ROWS)
      .map(({ resource, requests }) => [resource ?? "(none named)", formatCount(requests)]),
  );
  showRows(
    "#resources",
    resources.map((resource) => buildFilterRow(resource, now)),
  );
  showRows("#guards", guards.map(buildGuardRow));
  findElement("#guarding").toggleAttribute("hidden", guards.length === 0);
  const ignored = `${formatCount(ignored_checks)} checks were told to go on unchecked. The log says why.`;
  renderCell(findElement("#ignored"), [ignored_checks ? ignored : "", "bad"]);
}

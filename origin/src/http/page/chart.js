// The stacked chart of answers by layer, and its legend.

import { createSvgElement, findElement, renderCell } from "./dom.js";
import { formatCount, formatDuration, sum } from "./format.js";

const MARGIN = { left: 48, right: 4, top: 10, bottom: 24 };
const PIXELS_PER_STEP = 2;
const ALL_HOPS = ["edge", "origin"];
export const SERIES = [
  { label: "Edge filter", hops: ["edge"], layer: "filter", color: "#2f6fde" },
  { label: "Origin filter", hops: ["origin"], layer: "filter", color: "#7fb0f5" },
  { label: "Rate limit", hops: ALL_HOPS, layer: "limit", color: "#8b5cd6" },
  { label: "Validation", hops: ALL_HOPS, layer: "validation", color: "#9aa4b2" },
  { label: "Sentinel", hops: ALL_HOPS, layer: "sentinel", color: "#23b0b8" },
  { label: "Cache", hops: ALL_HOPS, layer: "cache", color: "#3aa76d" },
  { label: "MySQL", hops: ALL_HOPS, layer: "mysql", color: "#f0a020" },
  { label: "Shed (503)", hops: ALL_HOPS, layer: "shed", color: "#d93a42" },
];

/**
 * A rate for each series.
 * @param {Counts} answers
 */
export const getSeriesRates = (answers) =>
  SERIES.map(({ hops, layer }) => sum(hops.map((hop) => answers[hop]?.[layer] ?? 0)));

const legend = SERIES.map(({ color }) => {
  const entry = findElement("#legend").appendChild(document.createElement("li"));
  entry.style.setProperty("--color", color);
  return entry;
});

/** @param {number[]} rates */
export function showLegend(rates) {
  for (const [series, entry] of legend.entries())
    renderCell(entry, `${SERIES[series].label} ${formatCount(rates[series])}`);
}

/**
 * Where several seconds share a step, the busiest represents it, so that no short flood is averaged away.
 * @param {Map<number, number[]>} history
 * @param {number} start
 * @param {number} end
 * @param {number} seconds The duration of one step.
 * @returns {{ from: number, to: number, rates: number[] | undefined }[]}
 */
function buildSteps(history, start, end, seconds) {
  const steps = [];
  for (let first = start - (start % seconds); first < end; first += seconds) {
    const known = Array.from({ length: seconds }, (_, later) => history.get(first + later)).filter(
      (rates) => rates !== undefined,
    );
    const [rates] = known.sort((a, b) => sum(b) - sum(a));
    steps.push({ from: Math.max(first, start), to: Math.min(first + seconds, end), rates });
  }
  return steps;
}

/**
 * Seconds that are missing from `history` are drawn as a gap.
 * @param {Map<number, number[]>} history The rates of each second.
 * @param {number} end
 * @param {number} span In seconds.
 */
export function drawChart(history, end, span) {
  const chart = findElement("#chart");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  if (right <= left) return;
  const steps = buildSteps(history, end - span, end, Math.ceil((span * PIXELS_PER_STEP) / (right - left)));
  const peak = Math.max(4, ...steps.map(({ rates }) => sum(rates ?? [])));
  const unit = 10 ** Math.floor(Math.log10(peak / 4));
  const ceiling = 4 * unit * Math.ceil(peak / 4 / unit);
  /** @param {number} time */
  const x = (time) => right - ((right - left) * (end - time)) / span;
  /** @param {number} rate */
  const y = (rate) => bottom - ((bottom - top) * rate) / ceiling;
  /**
   * @param {{ from: number, to: number }} step
   * @param {number} low
   * @param {number} high
   */
  const buildBarPath = ({ from, to }, low, high) => `M${x(from)},${y(low)}H${x(to)}V${y(high)}H${x(from)}Z`;

  const gaps = steps.filter(({ rates }) => !rates).map((step) => buildBarPath(step, 0, ceiling));
  const grid = [0, 1, 2, 3, 4].flatMap((quarter) => {
    const rate = (ceiling * quarter) / 4;
    return [
      createSvgElement("line", { x1: left, x2: right, y1: y(rate), y2: y(rate) }),
      createSvgElement("text", { x: left - 6, y: y(rate) + 4, "text-anchor": "end" }, formatCount(rate)),
    ];
  });
  const ages = [1, 0.6, 0.2, 0]
    .map((share) => share * span)
    .filter((age) => right - x(end - age) > 70 || !age);
  const times = ages.map((age) =>
    createSvgElement(
      "text",
      { x: x(end - age), y: height - 6, "text-anchor": age ? "middle" : "end" },
      age ? `−${formatDuration(age)}` : "now",
    ),
  );
  const areas = SERIES.map(({ color }, series) => {
    const bars = steps.map(({ rates, ...step }) =>
      rates?.[series] ? buildBarPath(step, sum(rates.slice(0, series)), sum(rates.slice(0, series + 1))) : "",
    );
    return createSvgElement("path", { class: "area", fill: color, d: bars.join("") });
  });
  chart.replaceChildren(
    createSvgElement("path", { class: "gap", d: gaps.join("") }),
    ...grid,
    ...times,
    ...areas,
  );
}

// Human-readable formatting of numbers, sizes and times.

/** @type {[name: string, size: number][]} */
const BYTES = [
  ["GB", 1e9],
  ["MB", 1e6],
  ["kB", 1e3],
  ["B", 1],
];
/** @type {[name: string, size: number][]} */
const SECONDS = [
  ["d", 86_400],
  ["h", 3_600],
  ["min", 60],
  ["s", 1],
  ["ms", 1e-3],
];

export const { format: formatCount } = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
export const { format: formatPercent } = new Intl.NumberFormat("en", { style: "percent" });
const { format: formatRounded } = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/**
 * @param {[name: string, size: number][]} units The largest first.
 * @param {number} amount
 */
function formatInUnits(units, amount) {
  const [name, size] = units.find(([, size]) => amount >= size) ?? units[units.length - 1];
  return `${formatRounded(amount / size)} ${name}`;
}

/** @param {number} amount */
export const formatBytes = (amount) => formatInUnits(BYTES, amount);
/** @param {number} seconds */
export const formatDuration = (seconds) => (seconds ? formatInUnits(SECONDS, seconds) : "0 s");
/** @param {number} seconds Since the Unix epoch. */
export const formatTimeOfDay = (seconds) => new Date(1000 * seconds).toLocaleTimeString();
/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** @type {Record<Rates["condition"], Cell>} */
export const CONDITIONS = {
  idle: "No traffic",
  normal: ["Normal", "good"],
  flood: ["Flood", "warn"],
  flood_reaching_mysql: ["Flood reaches MySQL", "bad"],
  failing: ["Failing with 503", "bad"],
};

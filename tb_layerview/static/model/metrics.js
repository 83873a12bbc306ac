// Which scalars make a row of Metrics, and the x axes that they can be drawn against.

import { through } from "./sorted.js";

/** @typedef {import("./run.js").Run} Run */
/** @typedef {{unit: string, to: (step: number) => number, from: (x: number) => number}} Clock */

const UNCLIPPED = /(^|\/)unclipped_(?=gradient_norm$)/;
const ORDER = ["loss", "metric", "norm", "rate", "timing"];
const MOST_LOSSES = 3;
const MOST_UNGROUPED = 14;

/** @type {Clock} */
export const STEPS = { unit: "", to: (step) => step, from: (x) => x };

/** A role of `_core/scalar_roles.py`, by the first run that has the scalar. @param {Run[]} runs @param {string} name */
function roleOf(runs, name) {
  return runs.find((run) => Object.hasOwn(run.layout.roles, name))?.layout.roles[name] ?? "metric";
}

/**
 * @typedef {object} Metric What one chart, or one pair of charts, shows.
 * @property {string} name
 * @property {string[]} scalars its own, after the same norm before clipping where there is that too
 * @property {string} role
 * @property {("batch" | "epoch")[]} sides
 * @property {string} group
 */

/** The training loss first, then a rate and a gradient norm, then the other results, then the rest.
 * @param {Run[]} runs @returns {{leading: Metric[], others: Metric[]}} */
export function metricsOf(runs) {
  /** @type {Map<string, Set<string>>} */
  const views = new Map();
  for (const { name, view } of runs.flatMap((run) => run.layout.scalars))
    views.set(name, (views.get(name) ?? new Set()).add(view === "epoch" ? "epoch" : "batch"));
  const unclipped = new Map(
    [...views.keys()]
      .filter((name) => UNCLIPPED.test(name))
      .map((name) => [name.replace(UNCLIPPED, "$1"), name]),
  );
  const merged = new Set([...unclipped].flatMap(([clipped, name]) => (views.has(clipped) ? [name] : [])));
  const bare = [...views.keys()].filter((name) => !name.includes("/")).length;
  const rank = (/** @type {Metric} */ { role }) => (ORDER.includes(role) ? ORDER.indexOf(role) : 1);
  const all = [...views]
    .filter(([name]) => !merged.has(name))
    .map(([name, own]) => {
      const role = roleOf(runs, name);
      // A rate at the end of an epoch is one more point of the same curve.
      const sides = /** @type {const} */ (["batch", "epoch"]).filter(
        (side) => own.has(side) && !(side === "epoch" && role === "rate" && own.has("batch")),
      );
      const prefix = name.includes("/") ? name.slice(0, name.indexOf("/")) : "";
      const group = prefix || (role === "timing" ? "timing" : bare > MOST_UNGROUPED ? "other" : name);
      return { name, role, sides, group, scalars: [unclipped.get(name) ?? [], name].flat() };
    })
    .sort((a, b) => rank(a) - rank(b));
  const losses = new Set(runs.flatMap((run) => run.layout.main_losses));
  const shortest = (/** @type {string} */ role) =>
    all
      .filter((metric) => metric.role === role)
      .sort((a, b) => a.name.split("/").length - b.name.split("/").length)
      .slice(0, 1);
  const leading = [
    ...all.filter(({ name }) => losses.has(name)).slice(0, MOST_LOSSES),
    ...shortest("rate"),
    ...shortest("norm"),
  ];
  return { leading, others: all.filter((metric) => !leading.includes(metric)) };
}

const FEWEST_METRICS = 2;

/** The leading metrics, and further results for as long as there is `room` for their charts.
 * @param {ReturnType<typeof metricsOf>} metrics @param {number} room */
export function firstMetrics({ leading, others }, room) {
  const shown = [...leading];
  for (const metric of others) {
    const charts = [...shown, metric].flatMap(({ sides }) => sides).length;
    if (shown.length >= FEWEST_METRICS && (charts > room || metric.role === "timing")) break;
    shown.push(metric);
  }
  return shown;
}

/** Whether a name holds every word of a search. @param {string} name @param {string} search */
export const isFound = (name, search) =>
  search
    .toLowerCase()
    .split(/[\s*]+/)
    .every((word) => name.toLowerCase().includes(word));

/** The splits and views that a run has of a metric, training first. @param {Run} run @param {string} name */
export function keysOf(run, name) {
  const keys = run.layout.scalars.filter((key) => key.name === name);
  return keys.sort((a, b) => Number(b.split === "train") - Number(a.split === "train"));
}

/** The step at which each epoch began or ended, with the epochs finished by then. @param {Run} run */
function epochBoundaries(run) {
  const ends = run.marks("EpochEnd");
  // A run that is resumed in mid-epoch starts that epoch a second time.
  const starts = run.marks("EpochStart").filter(({ step, epoch }, i, all) => {
    const before = all[i - 1];
    return before?.epoch !== epoch || ends.some((end) => end.step > before.step && end.step <= step);
  });
  return new Map([
    ...ends.map((mark) => /** @type {const} */ ([mark.step, mark.epoch + 1])),
    ...starts.map((mark) => /** @type {const} */ ([mark.step, mark.epoch])),
  ]);
}

/** The epoch that a step belongs to, counted from 1. @param {Run} run @param {number} step */
export function epochAt(run, step) {
  const clock = epochClock(run);
  const latest = run.marks("EpochStart").at(-1);
  if (!clock) return latest && latest.epoch + 1;
  const last = Math.max(latest?.step ?? 0, run.marks("EpochEnd").at(-1)?.step ?? 0);
  return step > last ? Math.round(clock.to(last)) + 1 : Math.max(Math.ceil(clock.to(step) - 1e-9), 1);
}

/** Counts epochs finished; undefined for a run that has too few boundaries to tell. @param {Run} run @returns {Clock | undefined} */
export function epochClock(run) {
  const points = epochBoundaries(run);
  const steps = [...points.keys()].sort((a, b) => a - b);
  // A second `fit` numbers its epochs from 0 again, and an axis must keep rising.
  const epochs = steps.map((step) => points.get(step));
  for (let i = 1; i < epochs.length; i++) epochs[i] = Math.max(epochs[i], epochs[i - 1] + 1);
  return steps.length < 2
    ? undefined
    : { unit: "epoch", to: through(steps, epochs), from: through(epochs, steps) };
}

/** @param {import("../api.js").Frame} frame of `_tab/clock` @param {number} longest seconds @returns {Clock | undefined} */
export function timeClock({ columns, rows }, longest) {
  const [unit, seconds] = longest > 7200 ? ["h", 3600] : longest > 180 ? ["min", 60] : ["s", 1];
  const times = columns.seconds.map((/** @type {number} */ time) => time / seconds);
  if (rows < 2 || !(times[rows - 1] > times[0])) return undefined;
  return { unit, to: through(columns.steps, times), from: through(times, columns.steps) };
}

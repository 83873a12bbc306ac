// Which scalars make a row of Metrics, and the x axes that they can be drawn against.

import { through } from "./sorted.js";

/** @typedef {import("./run.js").Run} Run */
/** @typedef {{unit: string, to: (step: number) => number, from: (x: number) => number}} Clock */

/** The roles of scalars that describe the training and are no result of it, in the order shown. */
const AUXILIARY = ["norm", "rate", "timing"];

/** @type {Clock} */
export const STEPS = { unit: "", to: (step) => step, from: (x) => x };

/** A role of `_core/scalar_roles.py`, by the first run that has the scalar. @param {Run[]} runs @param {string} name */
export function roleOf(runs, name) {
  return runs.find((run) => Object.hasOwn(run.layout.roles, name))?.layout.roles[name] ?? "metric";
}

/** @param {Run[]} runs @param {string} name */
export const isResult = (runs, name) => !AUXILIARY.includes(roleOf(runs, name));

/** The training loss first, then the other results, then the rest. @param {Run[]} runs */
export function metricNames(runs) {
  const names = new Set(runs.flatMap((run) => run.layout.scalars.map((key) => key.name)));
  const losses = new Set(runs.flatMap((run) => run.layout.main_losses));
  const rank = (/** @type {string} */ name) =>
    losses.has(name) ? -2 : AUXILIARY.indexOf(roleOf(runs, name));
  return [...names].sort((a, b) => rank(a) - rank(b));
}

/** The splits and views that a run has of a metric, training first. @param {Run} run @param {string} name */
export function keysOf(run, name) {
  const keys = run.layout.scalars.filter((key) => key.name === name);
  return keys.sort((a, b) => Number(b.split === "train") - Number(a.split === "train"));
}

/** Counts epochs finished; undefined for a run that has too few boundaries to tell. @param {Run} run @returns {Clock | undefined} */
export function epochClock(run) {
  const points = new Map([
    ...run.marks("EpochEnd").map((mark) => /** @type {const} */ ([mark.step, mark.epoch + 1])),
    ...run.marks("EpochStart").map((mark) => /** @type {const} */ ([mark.step, mark.epoch])),
  ]);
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

/** A moving average that starts unbiased and passes over NaN. @param {Float64Array} values @param {number} weight */
export function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (!Number.isFinite(value)) return value;
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

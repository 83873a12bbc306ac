// What the charts of scalars have in common.

import { state } from "../state.js";
import { line } from "./drawing.js";
import { linear, logarithmic, padded, range, steady, withTails } from "./scales.js";

/**
 * The y scale that fits the values, logarithmic if that is chosen and some are positive.
 * @param {import("./drawing.js").Area} area @param {ArrayLike<number>[]} values
 * @param {{bulk?: number[], zoom?: number[]}} spans of what is no explosion, and of what the user has zoomed to
 */
export function valueScale({ bottom, top }, values, { bulk, zoom } = {}) {
  if (zoom) return state.logY && zoom[0] > 0 ? logarithmic(zoom, bottom, top, 0) : linear(zoom, bottom, top);
  const positive = range(values, (value) => value > 0);
  if (state.logY && positive[0] <= positive[1]) return logarithmic(steady(positive), bottom, top);
  const all = steady(range(values));
  if (!bulk || (bulk[0] <= all[0] && bulk[1] >= all[1])) return linear(padded(all), bottom, top);
  return withTails(steady(bulk), range([all, steady(bulk)]), bottom, top);
}

/**
 * A line through each bucket's least and greatest value, each at its own step, so no spike is lost.
 * @param {CanvasRenderingContext2D} context @param {Record<string, Float64Array>} points
 * @param {(step: number) => number} x @param {(value: number) => number} y @param {string} stroke
 */
export function envelope(context, { min, max, min_step, max_step }, x, y, stroke, alpha = 0.45) {
  const isMax = (/** @type {number} */ i) => (i % 2 === 1) === min_step[i >> 1] <= max_step[i >> 1];
  const xs = new Float64Array(2 * min.length).map((_, i) => x((isMax(i) ? max_step : min_step)[i >> 1]));
  const ys = xs.map((_, i) => y((isMax(i) ? max : min)[i >> 1]));
  line(context, xs, ys, { stroke, width: 1, alpha });
}

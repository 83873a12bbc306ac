// What the charts of scalars have in common.

import { state } from "../state.js";
import { line } from "./drawing.js";
import { linear, logarithmic, padded, range } from "./scales.js";

/** The y scale that fits the values, logarithmic if that is chosen and some are positive.
 * @param {import("./drawing.js").Area} area @param {ArrayLike<number>[]} values */
export function valueScale(area, values) {
  const positive = range(values, (value) => value > 0);
  if (state.logY && positive[0] <= positive[1]) return logarithmic(positive, area.bottom, area.top);
  return linear(padded(range(values)), area.bottom, area.top);
}

/**
 * A line through each bucket's least and greatest value, each at its own step, so no spike is lost.
 * @param {CanvasRenderingContext2D} context @param {Record<string, Float64Array>} points
 * @param {(step: number) => number} x @param {(value: number) => number} y @param {string} stroke
 */
export function envelope(context, { min, max, min_step, max_step }, x, y, stroke, alpha = 0.45) {
  const isMax = (/** @type {number} */ i) => (i % 2 === 1) === min_step[i >> 1] <= max_step[i >> 1];
  const across = (/** @type {number} */ i) => x((isMax(i) ? max_step : min_step)[i >> 1]);
  const up = (/** @type {number} */ i) => y((isMax(i) ? max : min)[i >> 1]);
  line(context, 2 * min.length, across, up, { stroke, width: 1, alpha });
}

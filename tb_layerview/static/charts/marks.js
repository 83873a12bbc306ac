// What happened in a run, drawn over a chart whose steps run across.

import { DATA, parentOf } from "../model/layers.js";
import { label, rule } from "./drawing.js";
import { color } from "./palette.js";

/**
 * @typedef {import("./drawing.js").Area} Area @typedef {import("../model/run.js").Run} Run
 * @typedef {(step: number) => number} Across
 */

/** A run's gaps and resumes.
 * @param {CanvasRenderingContext2D} context @param {Area} area @param {Run} run @param {Across} x */
export function runMarks(context, area, run, x) {
  for (const gap of run.marks("Gap")) {
    const [from, to] = [x(gap.step), x(gap.last_step)];
    context.fillStyle = hatching(context);
    context.fillRect(from, area.top, Math.max(to - from, 3), area.bottom - area.top);
  }
  for (const step of run.resumes) upright(context, area, x(step), "muted");
}

/** The first NaN, on the charts of the layer that made it: no snapshot may have caught it there.
 * @param {CanvasRenderingContext2D} context @param {Area} area @param {Run} run
 * @param {{path: string, kind: string}} series @param {Across} x */
export function originMarks(context, area, run, { path, kind }, x) {
  for (const mark of run.marks("NonFinite")) {
    const own = mark.path === path || mark.path === parentOf(path);
    if (kind === DATA ? mark.phase === "input" : own && mark.phase !== "input")
      upright(context, area, x(mark.step), "nonfinite");
  }
}

/** What the batch chart adds: each run's first NaN and skipped steps, and as many names of marks as fit.
 * @param {CanvasRenderingContext2D} context @param {Area} area @param {{run: Run, x: Across}[]} runs */
export function markDetails(context, area, runs) {
  /** @type {number[][]} */
  const taken = [];
  const name = (/** @type {string} */ text, /** @type {number} */ at, tone = "muted") => {
    const { width } = context.measureText(text);
    const left = at + width + 6 > area.right ? at - width - 4 : at + 4;
    if (at < area.left || at > area.right) return;
    if (taken.some(([from, to]) => left < to + 4 && from < left + width + 4)) return;
    taken.push([left, left + width]);
    label(context, text, left, area.top + 9, "left", color(tone));
  };
  for (const { run, x } of runs) {
    for (const { step } of run.marks("NonFinite")) {
      upright(context, area, x(step), "nonfinite");
      name("NaN/Inf", x(step), "nonfinite");
    }
  }
  for (const { run, x } of runs) {
    for (const step of run.resumes) name("resumed", x(step));
    for (const { step } of run.marks("Gap")) name("gap", x(step));
    context.fillStyle = color("warning");
    for (const { step } of run.marks("Skipped")) context.fillRect(x(step) - 1, area.bottom - 6, 2, 6);
  }
}

/** @param {CanvasRenderingContext2D} context @param {Area} area @param {number} at @param {string} tone */
function upright(context, area, at, tone) {
  rule(context, [at, area.top, at, area.bottom], color(tone), [4, 3]);
}

/** Stripes, through which whatever data a gap has left stays visible. @param {CanvasRenderingContext2D} context */
function hatching(context) {
  const tile = new OffscreenCanvas(5, 5);
  const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (tile.getContext("2d"));
  pen.fillStyle = color("superseded");
  for (let i = 0; i < 5; i++) pen.fillRect(i, 4 - i, 1, 1);
  return context.createPattern(tile, "repeat") ?? pen.fillStyle;
}

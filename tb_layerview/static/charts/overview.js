// The overview's heat maps, and the profile by depth beside them.

import { cursorStep, domain, goTo, zoomWindow } from "../actions.js";
import { whole } from "../model/format.js";
import { splitFor } from "../model/layers.js";
import { eventsNear } from "../model/run.js";
import { nearest } from "../model/sorted.js";
import { kindsOf, STATISTICS } from "../model/statistics.js";
import { labelOf, state } from "../state.js";
import { clipped, line, rule, xAxis } from "./drawing.js";
import {
  cellText,
  columnAt,
  drawCells,
  drawLegend,
  drawRowNames,
  LEGEND_HEIGHT,
  rowAt,
  shadesFor,
} from "./heat.js";
import { runMarks } from "./marks.js";
import { color, runColor } from "./palette.js";
import { counting, linear, logarithmic, range } from "./scales.js";

/**
 * @typedef {import("./chart.js").Plot} Plot @typedef {import("./chart.js").Spec} Spec
 * @typedef {import("./heat.js").Cells & {run: string, span: number[], merged: boolean}} Grid
 * @typedef {object} Subject What the charts of one overview have in common.
 * @property {string} statistic
 * @property {import("../model/layers.js").ModelNode[]} rows
 * @property {string[]} runs
 * @property {boolean} ratio whether it shows the second run over the first
 * @property {string} absent why there may be nothing to draw
 */

export const NAMES_WIDTH = 176;
const MARGINS = 2 + 18 + LEGEND_HEIGHT;

/** @type {WeakMap<object, {rows: Subject["rows"], grid: Grid}>} By the frame that it was picked from. */
const grids = new WeakMap();
/** @type {WeakMap<Grid, {under: Grid, grid: Grid}>} By the dividend. */
const ratios = new WeakMap();

/** The heat map of `subject.runs[index]`, or of the ratio. @param {Subject} subject @param {number} index @returns {Spec} */
export function heatSpec(subject, index) {
  const { statistic, runs, ratio } = subject;
  const split = splitOf(statistic, runs[index]);
  const named = split === "train" && state.split === "train" ? "" : `, ${split}`;
  const labels = runs.map(labelOf);
  const of = ratio ? `${labels[1]} ÷ ${labels[0]}${named}, on the steps they share` : labels[index] + named;
  return {
    kind: "overview",
    title: `${STATISTICS[statistic].label} of ${of}`,
    caption: () => [of],
    height: heightOf(subject),
    tallest: MARGINS + 48 * Math.max(subject.rows.length, 2),
    paint: (plot) => paintHeat(plot, subject, index),
  };
}

/** @param {Subject} subject @returns {Spec} */
export function profileSpec(subject) {
  return {
    kind: "profile",
    title: `${STATISTICS[subject.statistic].label} by depth`,
    caption: () => ["By depth"],
    height: heightOf(subject),
    tallest: MARGINS + 48 * Math.max(subject.rows.length, 2),
    watch: ["step", "hover"],
    paint: (plot) => paintProfile(plot, subject),
  };
}

/** @param {Subject} subject */
const heightOf = ({ rows }) => Math.max(Math.min(rows.length * 15, 280), 48) + MARGINS;

/** @param {Plot} plot @param {number} left */
const areaOf = (plot, left) => ({ left, right: plot.width - 8, top: 2, bottom: plot.height - MARGINS + 2 });

/** @param {string} statistic @param {string} run */
const splitOf = (statistic, run) => splitFor(state.model, run, kindsOf(state.model, statistic), state.split);

/** @param {Subject} subject */
const scaleOf = ({ statistic, ratio }) => (ratio ? "ratio" : STATISTICS[statistic].scale);

/** A grid for each run, or the one of their ratio. @param {Plot} plot @param {Subject} subject @returns {(Grid | undefined)[]} */
function readGrids(plot, { statistic, rows, runs, ratio }) {
  const top = state.model.find(state.scope) ?? state.model.root;
  const found = runs.map((run, i) => {
    const scope = top.inRun.get(run)?.path ?? top.path;
    const split = splitOf(statistic, run);
    const shared = ratio ? { shared: runs[1 - i] } : {};
    const frame = plot.read("overview", { run, statistic, scope, split, ...shared }, zoomWindow());
    if (!frame?.rows) return undefined;
    if (grids.get(frame)?.rows !== rows) grids.set(frame, { rows, grid: pick(frame, run, rows) });
    return grids.get(frame)?.grid;
  });
  const [under, over] = found;
  if (!ratio || !under || !over) return ratio ? [] : found;
  if (ratios.get(over)?.under !== under) ratios.set(over, { under, grid: divide(over, under) });
  return [ratios.get(over)?.grid];
}

/** @param {import("../api.js").Frame} frame @param {string} run @param {Subject["rows"]} rows */
function pick({ meta, columns }, run, rows) {
  const index = new Map(meta.paths.map((/** @type {string} */ path, /** @type {number} */ i) => [path, i]));
  const sources = rows.map((node) => index.get(node.inRun.get(run)?.path));
  return gridOf(run, columns.steps, rows.length, meta.merged, (row, column) =>
    sources[row] === undefined ? Number.NaN : columns.values[column * index.size + sources[row]],
  );
}

/** @param {Grid} over @param {Grid} under */
function divide(over, under) {
  const there = new Map(Array.from(under.steps, (step, i) => [step, i]));
  const pairs = Array.from(over.steps, (step, i) => [i, there.get(step) ?? -1]).filter(([, i]) => i >= 0);
  const steps = pairs.map(([i]) => over.steps[i]);
  return gridOf(under.run, steps, over.rows, over.merged, (row, column) => {
    const [a, b] = [over.value(row, pairs[column][0]), under.value(row, pairs[column][1])];
    return a === Infinity || b === Infinity ? Infinity : b === 0 ? Number.NaN : a / b;
  });
}

/** @param {string} run @param {ArrayLike<number>} steps @param {number} rows @param {boolean} merged @param {Grid["value"]} value @returns {Grid} */
function gridOf(run, steps, rows, merged, value) {
  const { length } = steps;
  const values = new Float32Array(rows * length);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < length; column++) values[row * length + column] = value(row, column);
  }
  return {
    run,
    steps,
    rows,
    merged,
    span: range([values], (each) => each > 0),
    value: (row, column) => values[row * length + column],
  };
}

/** Their paths from the selected node down. @param {Subject["rows"]} rows */
function namesOf(rows) {
  const prefix = `${state.scope}/`;
  return rows.map(({ path }) => (path.startsWith(prefix) ? path.slice(prefix.length) : path));
}

/** @param {Plot} plot @param {Subject} subject @param {number} index @returns {import("./chart.js").Painted | string} */
function paintHeat(plot, subject, index) {
  const { rows, statistic, ratio } = subject;
  const all = rows.length ? readGrids(plot, subject) : [];
  const grid = all[index];
  if (!grid?.steps.length)
    return ratio && rows.length ? "These runs have no snapshots of this at the same steps." : subject.absent;
  const { context } = plot;
  const named = index === 0 || plot.large;
  const area = areaOf(plot, named ? NAMES_WIDTH : 0);
  const x = counting(domain(), area.left, area.right);
  const shades = shadesFor(
    all.map((each) => each?.span ?? []),
    scaleOf(subject),
  );
  const run = state.loaded.find(({ name }) => name === grid.run) ?? state.loaded[0];
  drawCells(context, area, grid, x.at, shades);
  clipped(context, area, () => runMarks(context, area, run, x.at));
  if (named) drawRowNames(context, area, namesOf(rows));
  xAxis(context, area, x);
  drawLegend(context, area, shades);

  const merging = grid.merged && `a cell is the ${ratio ? "last" : "largest"} of its snapshots`;
  return {
    area,
    steps: { at: x.at, invert: x.invert },
    stops: grid.steps,
    rows: rows.length,
    remark: [STATISTICS[statistic].remark, merging].filter(Boolean).join(" · "),
    table: () => [
      ["layer", ...Array.from(grid.steps)],
      ...rows.map((node, row) => [node.path, ...Array.from(grid.steps, (_, i) => grid.value(row, i))]),
    ],
    tip(at, y) {
      const row = rowAt(area, rows.length, y);
      if (row === undefined) return undefined;
      const i = columnAt(grid, row, x, at);
      const value = {
        name: STATISTICS[statistic].label + (ratio ? ", ratio" : ""),
        value: cellText(grid.value(row, i)),
      };
      const notes = eventsNear(run, x.invert(at), x.invert(at + 4) - x.invert(at));
      return { title: rows[row].path, rows: [{ name: "Step", value: whole(grid.steps[i]) }, value], notes };
    },
    click(at, y) {
      const row = rowAt(area, rows.length, y);
      if (row !== undefined) goTo(rows[row].path, grid.steps[columnAt(grid, row, x, at)]);
      return row !== undefined;
    },
  };
}

/** @param {Plot} plot @param {Subject} subject @returns {import("./chart.js").Painted | string} */
function paintProfile(plot, subject) {
  const { rows, ratio } = subject;
  const all = (rows.length ? readGrids(plot, subject) : []).flatMap((grid) =>
    grid?.steps.length ? [grid] : [],
  );
  if (!all.length) return "";
  const { context } = plot;
  const area = areaOf(plot, plot.large ? NAMES_WIDTH : 6);
  // The scale spans all steps, so that the profile moves against a steady axis.
  const [low, high] = range(all.map((grid) => grid.span));
  const x =
    scaleOf(subject) === "share"
      ? linear([-0.04, 1.04], area.left, area.right)
      : logarithmic(low <= high ? [low, high] : [1, 10], area.left, area.right);
  const y = (/** @type {number} */ row) => area.top + ((row + 0.5) * (area.bottom - area.top)) / rows.length;
  const columns = all.map((grid) => nearest(grid.steps, state.hover ?? cursorStep()));
  const valuesAt = (/** @type {number} */ row) => all.map((grid, i) => grid.value(row, columns[i]));
  for (const { value } of x.ticks(Math.max((area.right - area.left) / 70, 2.5))) {
    rule(
      context,
      [x.at(value), area.top, x.at(value), area.bottom],
      color(ratio && value === 1 ? "line" : "grid"),
    );
  }
  xAxis(context, area, x);
  if (plot.large) drawRowNames(context, area, namesOf(rows));
  for (const [i, grid] of all.entries()) {
    const present = [...rows.keys()].filter((row) => !Number.isNaN(grid.value(row, columns[i])));
    const across = (/** @type {number} */ n) => x.at(grid.value(present[n], columns[i]));
    const stroke = ratio ? color("text") : runColor(grid.run);
    line(context, present.length, across, (n) => y(present[n]), { stroke, dots: rows.length <= 60 });
    context.fillStyle = color("nonfinite");
    for (const row of present)
      if (grid.value(row, columns[i]) === Infinity) context.fillRect(area.right - 5, y(row) - 2, 5, 4);
  }
  const step = all[0].steps[columns[0]];
  const names = all.map(
    (grid, i) => `${ratio ? "ratio" : labelOf(grid.run)} at step ${whole(grid.steps[columns[i]])}`,
  );
  return {
    area,
    rows: rows.length,
    remark: `step ${whole(step)}`,
    table: () => [["layer", ...names], ...rows.map((node, row) => [node.path, ...valuesAt(row)])],
    tip(_, at) {
      const row = rowAt(area, rows.length, at);
      if (row === undefined) return undefined;
      return {
        title: rows[row].path,
        rows: valuesAt(row).map((value, i) => ({ name: names[i], value: cellText(value) })),
      };
    },
    click(_, at) {
      const row = rowAt(area, rows.length, at);
      if (row !== undefined) goTo(rows[row].path, step);
      return true;
    },
  };
}

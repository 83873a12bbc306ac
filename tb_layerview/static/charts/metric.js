// The batch chart and the epoch chart of one metric.

import { cursorStep, domain, zoomWindow } from "../actions.js";
import { counted, exact, number, whole } from "../model/format.js";
import { epochClock, keysOf, STEPS, smoothed, timeClock } from "../model/metrics.js";
import { eventsNear } from "../model/run.js";
import { nearest } from "../model/sorted.js";
import { labelOf, state } from "../state.js";
import { envelope, valueScale } from "./curves.js";
import { clipped, inside, line, nonFiniteTicks, rule, xAxis, yAxis } from "./drawing.js";
import { markDetails, runMarks } from "./marks.js";
import { color, runColor, seriesColor } from "./palette.js";
import { openPass } from "./pass.js";
import { counting, linear, range } from "./scales.js";
import { openSpike } from "./spike.js";

/**
 * @typedef {import("./chart.js").Plot} Plot
 * @typedef {import("../model/run.js").Run} Run
 * @typedef {import("../model/metrics.js").Clock} Clock
 * @typedef {object} Curve
 * @property {Run} run
 * @property {string} split
 * @property {string} view
 * @property {boolean} superseded
 * @property {boolean} passes whether it holds many batches at each step, as validation does
 * @property {Record<string, Float64Array>} points the columns of `_tab/scalars`
 * @property {Clock} clock
 */

const BUCKETS = 800;

/** Solid, dashed, dotted, and then a dash with more and more dots. @param {number} index */
const dashes = (index) =>
  [[], [5, 3], [1, 3]][index] ?? [
    7,
    2,
    ...Array(index - 2)
      .fill([1, 2])
      .flat(),
  ];

/**
 * @param {string} name @param {"batch" | "epoch"} side
 * @param {{spikes: boolean, caption: () => import("../dom.js").Child[]}} options
 * @returns {import("./chart.js").Spec}
 */
export function metricSpec(name, side, { spikes, caption }) {
  const evaluated = state.loaded.flatMap((run) =>
    keysOf(run, name)
      .filter((key) => key.view === "batch" && key.split !== "train")
      .map((key) => ({ run: run.name, split: key.split })),
  );
  const batches = {
    label: "Batches",
    title: `Open the batches of the ${evaluated[0]?.split} pass nearest the cursor`,
    act: () => openPass(evaluated[0].run, name, evaluated[0].split, cursorStep()),
  };
  return {
    kind: side,
    title: `${name} by ${side}`,
    caption,
    height: 112,
    watch: ["view", "smoothing", "logY", "x"],
    actions: evaluated.length ? [batches] : [],
    paint: (plot) => paint(plot, name, side, spikes),
  };
}

/** One run tells its splits apart by colour; several runs keep their colours and use dashes.
 * @param {string} run @param {string} split */
export function strokeOf(run, split) {
  const found = state.loaded.flatMap(({ layout }) => layout.scalars.map((key) => key.split));
  const index = [...new Set(["train", "validation", "test", ...found])].indexOf(split);
  if (state.loaded.length > 1) return { stroke: runColor(run), dash: dashes(index) };
  const others = [1, 2, 3, 4, 5, 6, 7].map(seriesColor).filter((other) => other !== runColor(run));
  return { stroke: index ? others[(index - 1) % others.length] : runColor(run), dash: [] };
}

/** The views that the batch chart draws of a split: those chosen, or the one there is.
 * @param {Run} run @param {string} name @param {string} split */
export function batchViews(run, name, split) {
  const views = keysOf(run, name).flatMap((key) =>
    key.split === split && key.view !== "epoch" ? [key.view] : [],
  );
  const wanted = split === "train" ? state.view : "batch";
  return views.includes(wanted) ? [wanted] : views;
}

/** @param {Plot} plot @param {string} name @param {"batch" | "epoch"} side @param {boolean} spikes */
function paint(plot, name, side, spikes) {
  const clocks = readClocks(plot);
  const area = inside(plot, 44, 8);
  const [from, to] = domain();
  const zoomed = "from" in zoomWindow();
  const ends = state.loaded.map((run, i) => [
    clocks[i].to(from),
    clocks[i].to(zoomed ? to : Math.min(to, run.furthest)),
  ]);
  const span = clocks[0] === STEPS ? [from, to] : zoomed ? ends[0] : range(ends);
  const all = state.loaded.flatMap((run, i) =>
    readCurves(plot, run, name, clocks[i], zoomed ? span : undefined),
  );
  // A pass's spread stands behind the epoch's value too.
  const curves = all.filter((curve) => (curve.view === "epoch") === (side === "epoch") || curve.passes);
  if (!curves.length)
    return side === "epoch" ? "No epoch has ended with this value." : "Recorded by epoch only.";

  const { context } = plot;
  const x = (clocks[0].unit && clocks[0].unit !== "epoch" ? linear : counting)(span, area.left, area.right);
  const y = valueScale(
    area,
    all.flatMap(({ points, clock }) => onView(points, clock, span)),
  );
  const across = (/** @type {Clock} */ clock) => (/** @type {number} */ step) => x.at(clock.to(step));
  const steps = { at: across(clocks[0]), invert: (/** @type {number} */ at) => clocks[0].from(x.invert(at)) };
  yAxis(context, area, y);
  xAxis(context, area, x, clocks[0].unit);
  clipped(context, area, () => {
    if (side === "batch") drawEpochs(context, area, steps.at);
    const runs = state.loaded.map((run, i) => ({ run, x: across(clocks[i]) }));
    for (const each of runs) runMarks(context, area, each.run, each.x);
    if (side === "batch") markDetails(context, area, runs);
    for (const curve of curves) drawCurve(context, area, curve, across(curve.clock), y.at, side);
  });

  const closest = (/** @type {Curve} */ curve, /** @type {number} */ at) =>
    nearest(curve.points.last, curve.clock.from(x.invert(at)));
  const pins = state.loaded.flatMap((run, i) =>
    (spikes && side === "batch" ? run.marks("Spike") : []).map(({ step }) => ({
      x: across(clocks[i])(step),
      label: `Open the spike at step ${whole(step)} of ${labelOf(run.name)}`,
      color: state.loaded.length > 1 ? runColor(run.name) : color("warning"),
      act: () => openSpike(run, step),
    })),
  );
  /** @type {import("./chart.js").Painted} */
  const painted = {
    area,
    steps,
    stops: curves.find((curve) => !curve.superseded)?.points.last,
    pins: pins.filter((pin) => pin.x >= area.left && pin.x <= area.right),
    table: () => tableOf(name, curves),
    tip(at) {
      const step = Math.round(steps.invert(at));
      const reach = Math.abs(steps.invert(at + 4) - steps.invert(at));
      const rows = curves.map((curve) => describe(curve, peakNear(curve, closest(curve, at), reach), step));
      return {
        title: `Step ${whole(step)}`,
        rows,
        notes: state.loaded.flatMap((run) => eventsNear(run, step, reach)),
      };
    },
    click(at, height) {
      const hit = curves.find((curve) => {
        const [i, { last, min, max }] = [closest(curve, at), curve.points];
        const beside = curve.passes && Math.abs(across(curve.clock)(last[i]) - at) < 5;
        return beside && height > y.at(max[i]) - 5 && height < y.at(min[i]) + 5;
      });
      if (hit) openPass(hit.run.name, name, hit.split, hit.points.last[closest(hit, at)]);
      return !!hit;
    },
  };
  if (state.x !== "step" && clocks[0] === STEPS) painted.remark = `by step: no ${state.x} axis is known`;
  return painted;
}

/** A clock for each run; steps for all, unless each has the chosen one. @param {Plot} plot @returns {Clock[]} */
function readClocks(plot) {
  const frames = state.x === "time" ? state.loaded.map((run) => plot.read("clock", { run: run.name })) : [];
  const longest = Math.max(0, ...frames.map((frame) => frame?.columns.seconds.at(-1) ?? 0));
  const clocks = state.loaded.map((run, i) =>
    state.x === "epoch" ? epochClock(run) : frames[i] && timeClock(frames[i], longest),
  );
  return clocks.every(Boolean) ? /** @type {Clock[]} */ (clocks) : clocks.map(() => STEPS);
}

/** @param {Plot} plot @param {Run} run @param {string} name @param {Clock} clock @param {number[]} [span] @returns {Curve[]} */
function readCurves(plot, run, name, clock, span) {
  const window = span ? { from: Math.floor(clock.from(span[0])), to: Math.ceil(clock.from(span[1])) } : {};
  const keys = keysOf(run, name).filter(
    (key) => key.view === "epoch" || batchViews(run, name, key.split).includes(key.view),
  );
  return (state.superseded && run.resumes.length ? [true, false] : [false]).flatMap((superseded) =>
    keys.flatMap(({ split, view }) => {
      const frame = plot.read(
        "scalars",
        { run: run.name, name, split, view, superseded, buckets: BUCKETS },
        window,
      );
      if (!frame?.rows) return [];
      const passes = frame.meta.repeated && split !== "train" && view !== "epoch" && !superseded;
      return [{ run, split, view, superseded, clock, passes, points: frame.columns }];
    }),
  );
}

/** The extremes within `span`; the points just outside it only lead the lines to the edges.
 * @param {Curve["points"]} points @param {Clock} clock @param {number[]} span */
function onView({ first, last, min, max }, clock, span) {
  const shown = (/** @type {number} */ _, /** @type {number} */ i) =>
    clock.to(last[i]) >= span[0] && clock.to(first[i]) <= span[1];
  return [min.filter(shown), max.filter(shown)];
}

/** @param {CanvasRenderingContext2D} context @param {import("./drawing.js").Area} area @param {(step: number) => number} x */
function drawEpochs(context, area, x) {
  const ends = state.loaded[0].marks("EpochEnd").map((mark) => x(mark.step));
  const shown = ends.filter((at) => at >= area.left && at <= area.right);
  if (shown.length > (area.right - area.left) / 6) return;
  for (const at of shown) rule(context, [at, area.top, at, area.bottom], color("grid"));
}

/**
 * @param {CanvasRenderingContext2D} context @param {import("./drawing.js").Area} area @param {Curve} curve
 * @param {(step: number) => number} x @param {(value: number) => number} y @param {string} side
 */
function drawCurve(context, area, { run, split, view, superseded, passes, points }, x, y, side) {
  const { first, last, mean, min, max, count, nonfinite } = points;
  const style = superseded ? { stroke: color("superseded"), dash: [] } : strokeOf(run.name, split);
  const middle = (/** @type {number} */ i) => x((first[i] + last[i]) / 2);
  const sparse = mean.length < (area.right - area.left) / 9;
  nonFiniteTicks(context, area, nonfinite, middle);
  if (passes) {
    Object.assign(context, { fillStyle: style.stroke, globalAlpha: sparse ? 0.4 : 0.2 });
    for (let i = 0; i < mean.length; i++)
      context.fillRect(middle(i) - 1.5, y(max[i]), 3, y(min[i]) - y(max[i]));
    context.globalAlpha = 1;
    // The mean of a pass's batches need not be its epoch value, so it stays off the epoch chart.
    if (side === "batch")
      line(context, mean.length, middle, (i) => y(mean[i]), { ...style, width: 1, dots: sparse });
    return;
  }
  const weight = Math.min(Math.max(state.smoothing, 0), 0.99);
  const values = weight ? smoothed(mean, weight) : mean;
  if (weight || count.some((n) => n > 1)) envelope(context, points, x, y, style.stroke);
  const emphasis = view === "batch" ? { width: 1, alpha: state.view === "both" ? 0.55 : 1 } : { width: 1.6 };
  line(context, values.length, middle, (i) => y(values[i]), {
    ...style,
    ...emphasis,
    dots: view === "epoch" && sparse,
  });
}

/** A spike is one pixel wide, so the read-out snaps to one that is close.
 * @param {Curve} curve @param {number} index @param {number} reach in steps */
function peakNear({ points: { last, max, mean } }, index, reach) {
  let peak = index;
  for (let i = Math.max(index - 8, 0); i <= Math.min(index + 8, last.length - 1); i++) {
    if (Math.abs(last[i] - last[index]) <= reach && max[i] > max[peak]) peak = i;
  }
  return max[peak] > 3 * Math.abs(mean[index]) ? peak : index;
}

/** @param {Curve} curve @param {number} i @param {number} step */
function describe({ run, split, view, superseded, passes, points }, i, step) {
  const { last, mean, min, max, max_step, count, nonfinite } = points;
  const several = count[i] > 1;
  const peak = passes ? "" : ` at ${whole(max_step[i])}`;
  const spread = several
    ? `, mean of ${counted(count[i], "point")}; ${number(min[i])} to ${number(max[i])}${peak}`
    : "";
  const where = last[i] === step || (several && !passes) ? "" : ` (step ${whole(last[i])})`;
  const value = nonfinite[i] === count[i] ? "NaN or Inf" : exact(mean[i]) + spread;
  return {
    color: superseded ? color("superseded") : strokeOf(run.name, split).stroke,
    name: `${state.loaded.length > 1 ? `${labelOf(run.name)} ` : ""}${split} ${view}${superseded ? ", superseded" : ""}${where}`,
    value: value + (several && nonfinite[i] ? `; ${whole(nonfinite[i])} NaN or Inf` : ""),
  };
}

/** @param {string} name @param {Curve[]} curves */
function tableOf(name, curves) {
  const columns = ["first", "last", "count", "mean", "min", "max", "nonfinite"];
  const rows = curves.flatMap(({ run, split, view, superseded, points }) =>
    Array.from(points.last, (_, i) => [
      run.name,
      name,
      split,
      view,
      Number(superseded),
      ...columns.map((c) => points[c][i]),
    ]),
  );
  return [
    ["run", "name", "split", "view", "superseded", "first_step", "last_step", ...columns.slice(2)],
    ...rows,
  ];
}

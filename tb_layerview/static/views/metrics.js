// A row for each metric: by batch on the left, by epoch on the right.

import { chart } from "../charts/chart.js";
import { batchViews, metricSpec, strokeOf } from "../charts/metric.js";
import { choice, fill, h, lineKey, pager, panel, toggle } from "../dom.js";
import { keysOf, metricNames, roleOf } from "../model/metrics.js";
import { state, update, watch } from "../state.js";

export function metricsView() {
  const rows = h("div");
  const pages = pager("metrics");
  const superseded = toggle("superseded", "Superseded");
  superseded.title = "Show in grey the points that a resume replaced";
  const controls = [
    choice("view", "Batch chart", { batch: "Each batch", running: "Running", both: "Both" }),
    choice("x", "X axis", { step: "Step", epoch: "Epoch", time: "Time" }),
    toggle("logY", "Log y"),
    smoothing(),
    superseded,
    pages.element,
  ];
  const element = panel("Metrics", controls, rows);
  /** @type {Map<string, HTMLElement>} Rows are kept for as long as they would be built the same. */
  let built = new Map();

  watch(["loaded", "metrics", "view", "colors", "dark"], () => {
    const names = metricNames(state.loaded);
    element.hidden = !names.length;
    superseded.hidden = !state.loaded.some((run) => run.resumes.length);
    pages.offer(names);
    const before = [...built.keys()].join();
    built = new Map(
      pages.shown(names).map((name, i) => {
        const key = JSON.stringify([
          name,
          i === 0,
          labelsOf(name),
          legendOf(name, "batch"),
          legendOf(name, "epoch"),
          state.runs,
        ]);
        return [key, built.get(key) ?? row(name, i === 0 || roleOf(state.loaded, name) === "norm")];
      }),
    );
    if ([...built.keys()].join() !== before) fill(rows, ...built.values());
  });
  return element;
}

function smoothing() {
  /** @type {HTMLInputElement} */
  const slider = h("input", {
    type: "range",
    min: 0,
    max: 0.99,
    step: 0.01,
    input: () => update({ smoothing: slider.valueAsNumber }),
  });
  watch(["smoothing"], () => Object.assign(slider, { value: state.smoothing, title: state.smoothing }));
  return h("label", { class: "smoothing" }, "Smoothing", slider);
}

/** What the recorder says a metric's values really are. @param {string} name */
function labelsOf(name) {
  const labels = state.loaded.flatMap((run) => run.marks("Label").filter((mark) => mark.name === name));
  return [...new Set(labels.map((mark) => mark.text))].join(" ");
}

/** @param {string} name @param {"batch" | "epoch"} side */
function legendOf(name, side) {
  const entries = state.loaded.flatMap((run) =>
    keysOf(run, name).flatMap(({ split, view }) => {
      const views = batchViews(run, name, split).map((each) => (each === "batch" ? "each batch" : each));
      if ((view === "epoch") !== (side === "epoch")) return [];
      const { stroke, dash } = strokeOf(run.name, split);
      const text = side === "epoch" ? split : `${split}, ${views.join(" and ")}`;
      return [{ text, stroke: state.loaded.length > 1 ? "currentColor" : stroke, dash }];
    }),
  );
  return [...new Map(entries.map((entry) => [entry.text, entry])).values()];
}

/** @param {string} name @param {boolean} spikes whether captured spikes open from it */
function row(name, spikes) {
  const charts = /** @type {const} */ (["batch", "epoch"]).map((side) => {
    const caption = () => [
      h("b", {}, side === "batch" ? name : "by epoch"),
      ...legendOf(name, side).map(({ text, dash, stroke }) => lineKey(text, dash, stroke)),
    ];
    return chart(metricSpec(name, side, { spikes, caption }));
  });
  const label = labelsOf(name);
  return h(
    "div",
    { class: "metric", "data-metric": name },
    ...charts,
    label && h("p", { class: "muted" }, `${name}: ${label}`),
  );
}

// The bar along the top: runs, filter, step cursor, zoom, notes, and the live switch.

import { cursorStep, domain, moveCursor, resetZoom } from "../actions.js";
import { h, muted, openDialog, searchBox, table, toggle } from "../dom.js";
import { whole } from "../model/format.js";
import { isTrainableOnly } from "../model/outline.js";
import { state, update, watch } from "../state.js";
import { notesView } from "./notes.js";
import { pickerView } from "./picker.js";

const KEYS = [
  ["Click", "Put the cursor there; in the overview, go to that layer"],
  ["Drag, or Ctrl + wheel", "Zoom every chart"],
  ["Drag up or down", "Zoom a metric’s values"],
  ["Double click, or 0", "Show all steps"],
  ["+ and −", "Zoom around the cursor"],
  ["← and →", "Move the cursor; with Shift, pan"],
  ["Home and End", "Go to the first step; follow the newest"],
  ["↑, ↓ and Enter", "Choose a row of the overview, and go to it"],
  ["Shift + Enter", "In a map, overlay that role in every block"],
  ["/", "Filter layers"],
];

export function toolbarView() {
  const help = h("button", { "aria-label": "Mouse and keys", title: "Mouse and keys", click: showKeys }, "?");
  const live = toggle("live", "Live", "Follow the runs as they grow");
  Object.assign(live, { className: "live", hidden: !!state.held });
  const runs = toggle("table", "Table", "Every run, with its settings and results");
  watch(["names"], () => {
    runs.hidden = (state.names?.length ?? 0) < 2;
  });
  const [opener, ...picker] = pickerView();
  const controls = [opener, runs, ...picker, filterBox(), trainableBox(), stepControls(), notesView()];
  const element = h("header", { class: "toolbar" }, h("h1", {}, "Layers"), ...controls, live, help);
  // It takes a second line where the runs' names need one, and what sticks below it has to know.
  new ResizeObserver(() =>
    document.documentElement.style.setProperty("--toolbar", `${element.offsetHeight}px`),
  ).observe(element);
  return element;
}

function trainableBox() {
  const box = h("input", { type: "checkbox" });
  box.addEventListener("change", () => update({ trainable: box.checked ? "on" : "off" }));
  const label = h("label", { class: "check" }, box, "Trainable only");
  watch(["model", "trainable"], () => {
    label.hidden = !isTrainableOnly(state.model, "on");
    box.checked = isTrainableOnly(state.model, state.trainable);
  });
  return label;
}

function showKeys() {
  openDialog("Mouse and keys", table(["On a chart", "Does"], KEYS)).classList.add("narrow");
}

function filterBox() {
  const box = searchBox("filter", "Filter layers", "Filter layers");
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    box.focus();
  });
  return box;
}

function stepControls() {
  const slider = h("input", { type: "range", "aria-label": "Step" });
  slider.addEventListener("input", () => moveCursor(slider.valueAsNumber));
  const box = h("input", { class: "step-number", inputmode: "numeric", "aria-label": "Step number" });
  box.addEventListener("change", () => {
    const step = Number.parseInt(box.value.replaceAll(",", ""), 10);
    if (Number.isFinite(step)) moveCursor(step);
    box.value = whole(cursorStep());
  });
  const nudge = (/** @type {string} */ name, /** @type {string} */ text, /** @type {number} */ way) =>
    h("button", { class: "plain", "aria-label": name, click: () => moveCursor(cursorStep() + way) }, text);
  const follow = () => update({ step: null });
  const newest = h("button", { title: "Let the cursor follow the newest step", click: follow }, "Newest");
  const reset = h("button", { title: "Show all steps and values", click: resetZoom }, "Reset zoom");
  const [previous, next] = [nudge("Previous step", "‹", -1), nudge("Next step", "›", 1)];
  const element = h("div", { class: "steps" }, muted("Step"), previous, slider, next, box, newest, reset);
  watch(["step", "zoom", "ranges", "loaded", "superseded"], (changed) => {
    const [min, max] = domain();
    Object.assign(slider, { min, max, value: cursorStep() });
    if (document.activeElement !== box || changed.has("step")) box.value = whole(cursorStep());
    newest.setAttribute("aria-pressed", `${state.step === null}`);
    reset.disabled = !state.zoom.length && !state.ranges.length;
    element.style.visibility = state.loaded.length ? "" : "hidden";
  });
  return element;
}

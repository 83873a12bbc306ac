// The bar along the top: runs, filter, step cursor, zoom, notes, and the live switch.

import { cursorStep, domain, moveCursor } from "../actions.js";
import { h, openDialog, table, toggle } from "../dom.js";
import { whole } from "../model/format.js";
import { state, update, watch } from "../state.js";
import { notesView } from "./notes.js";
import { pickerView } from "./picker.js";

const KEYS = [
  ["Click", "Put the cursor there; in the overview, go to that layer"],
  ["Drag, or Ctrl + wheel", "Zoom every chart"],
  ["Double click, or 0", "Show all steps"],
  ["+ and −", "Zoom around the cursor"],
  ["← and →", "Move the cursor; with Shift, pan"],
  ["Home and End", "Go to the first step; follow the newest"],
  ["↑, ↓ and Enter", "Choose a row of the overview, and go to it"],
  ["/", "Filter layers"],
];

export function toolbarView() {
  const help = h("button", { "aria-label": "Mouse and keys", title: "Mouse and keys", click: showKeys }, "?");
  const live = toggle("live", "Live");
  Object.assign(live, { className: "live", title: "Follow the runs as they grow" });
  return h(
    "header",
    { class: "toolbar" },
    h("h1", {}, "Layers"),
    pickerView(),
    filterBox(),
    stepControls(),
    notesView(),
    live,
    help,
  );
}

function showKeys() {
  openDialog("Mouse and keys", table(["On a chart", "Does"], KEYS)).classList.add("narrow");
}

function filterBox() {
  /** @type {HTMLInputElement} */
  const box = h("input", {
    type: "search",
    class: "filter",
    placeholder: "Filter: block_*/dense",
    "aria-label": "Filter layers",
    spellcheck: "false",
    input: () => update({ filter: box.value }),
  });
  watch(["filter"], () => {
    if (box.value !== state.filter) box.value = state.filter;
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    box.focus();
  });
  return box;
}

function stepControls() {
  /** @type {HTMLInputElement} */
  const slider = h("input", {
    type: "range",
    "aria-label": "Step",
    input: () => moveCursor(slider.valueAsNumber),
  });
  /** @type {HTMLInputElement} */
  const box = h("input", {
    class: "step-number",
    inputmode: "numeric",
    "aria-label": "Step number",
    change: () => {
      const step = Number.parseInt(box.value.replaceAll(",", ""), 10);
      if (Number.isFinite(step)) moveCursor(step);
      box.value = whole(cursorStep());
    },
  });
  const nudge = (/** @type {string} */ name, /** @type {string} */ text, /** @type {number} */ way) =>
    h("button", { class: "plain", "aria-label": name, click: () => moveCursor(cursorStep() + way) }, text);
  const newest = h(
    "button",
    { title: "Let the cursor follow the newest step", click: () => update({ step: null }) },
    "Newest",
  );
  const reset = h("button", { title: "Show all steps", click: () => update({ zoom: [] }) }, "Reset zoom");
  const element = h(
    "div",
    { class: "steps" },
    ...[
      h("span", { class: "muted" }, "Step"),
      nudge("Previous step", "‹", -1),
      slider,
      nudge("Next step", "›", 1),
      box,
      newest,
      reset,
    ],
  );
  watch(["step", "zoom", "loaded", "superseded"], (changed) => {
    const [min, max] = domain();
    Object.assign(slider, { min, max, value: cursorStep() });
    if (document.activeElement !== box || changed.has("step")) box.value = whole(cursorStep());
    newest.setAttribute("aria-pressed", `${state.step === null}`);
    reset.disabled = !state.zoom.length;
    element.style.visibility = state.loaded.length ? "" : "hidden";
  });
  return element;
}

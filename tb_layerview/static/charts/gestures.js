// The pointer and the keyboard on a chart.

import { cursorStep, domain, moveCursor, zoomBy, zoomTo } from "../actions.js";
import { h } from "../dom.js";
import { bisect } from "../model/sorted.js";
import { update } from "../state.js";
import { hideTip, showTip } from "./tooltip.js";

/** @typedef {import("./chart.js").Chart} Chart */

const DRAG_PIXELS = 5;

/** @param {Chart} chart */
export function addGestures(chart) {
  addPointer(chart);
  addKeys(chart);
}

/** @param {Chart} chart */
function addPointer(chart) {
  const { canvas, surface } = chart;
  const selection = h("div", { class: "selection" });
  /** @type {number | null} */
  let anchor = null;
  const within = (/** @type {number} */ x) => {
    const area = chart.painted?.area;
    return area ? Math.min(Math.max(x, area.left), area.right) : x;
  };
  const release = () => {
    anchor = null;
    selection.remove();
  };

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    anchor = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const { steps, tip } = chart.painted ?? {};
    const x = within(offsetX);
    if (steps) update({ hover: Math.round(steps.invert(x)) });
    showTip(surface, tip?.(x, offsetY), x, offsetY);
    if (steps && anchor !== null && Math.abs(offsetX - anchor) > DRAG_PIXELS) {
      const start = within(anchor);
      selection.setAttribute("style", `left:${Math.min(start, x)}px;width:${Math.abs(x - start)}px`);
      surface.append(selection);
    }
  });
  canvas.addEventListener("pointerup", ({ offsetX, offsetY }) => {
    const [start, painted] = [anchor, chart.painted];
    release();
    if (start === null || !painted) return;
    const { steps, click } = painted;
    if (Math.abs(offsetX - start) > DRAG_PIXELS) {
      const [from, to] = [within(start), within(offsetX)].sort((a, b) => a - b);
      if (steps) zoomTo(steps.invert(from), steps.invert(to));
    } else if (click?.(offsetX, offsetY)) {
      hideTip();
    } else if (steps) {
      moveCursor(steps.invert(within(offsetX)));
    }
  });
  canvas.addEventListener("pointercancel", release);
  canvas.addEventListener("pointerleave", () => {
    update({ hover: null });
    hideTip();
  });
  canvas.addEventListener("dblclick", () => update({ zoom: [] }));
  canvas.addEventListener(
    "wheel",
    (event) => {
      // The plain wheel scrolls the page. A pinch on a touchpad arrives with Ctrl held.
      const steps = chart.painted?.steps;
      if (!steps || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      zoomBy(2 ** (Math.max(Math.min(event.deltaY, 100), -100) / 200), steps.invert(within(event.offsetX)));
    },
    { passive: false },
  );
}

/** @param {Chart} chart */
function addKeys(chart) {
  const { surface } = chart;
  let row = 0;
  surface.addEventListener("blur", hideTip);
  surface.addEventListener("keydown", (event) => {
    const painted = chart.painted;
    if (event.target !== surface || !painted || event.ctrlKey || event.metaKey || event.altKey) return;
    const { area, rows = 0 } = painted;
    const spot = () => [
      Math.min(Math.max(painted.steps?.at(cursorStep()) ?? area.right, area.left), area.right),
      area.top + ((row + 0.5) / (rows || 1)) * (area.bottom - area.top),
    ];
    const [from, to] = domain();
    const pan = (/** @type {number} */ way) =>
      zoomTo(from + (way * (to - from)) / 4, to + (way * (to - from)) / 4);
    const sideways = event.shiftKey ? pan : (/** @type {number} */ way) => stepOn(way, painted.stops);
    /** @type {Record<string, (() => unknown) | 0>} */
    const keys = {
      ArrowLeft: () => sideways(-1),
      ArrowRight: () => sideways(1),
      ArrowUp: rows && (() => (row = Math.max(row - 1, 0))),
      ArrowDown: rows && (() => (row = Math.min(row + 1, rows - 1))),
      Home: () => moveCursor(from),
      End: () => update({ step: null }),
      "+": () => zoomBy(0.5, cursorStep()),
      "=": () => zoomBy(0.5, cursorStep()),
      "-": () => zoomBy(2, cursorStep()),
      0: () => update({ zoom: [] }),
      Enter: () => painted.click?.(spot()[0], spot()[1]),
    };
    const act = keys[event.key];
    if (!act) return;
    event.preventDefault();
    act();
    const [x, y] = spot();
    showTip(surface, /^(Arrow|Home|End)/.test(event.key) ? painted.tip?.(x, y) : undefined, x, y, true);
  });
}

/** Moves the cursor to the next of `stops`, or by one step. @param {number} way @param {ArrayLike<number>} [stops] */
function stepOn(way, stops) {
  const step = cursorStep();
  const next = stops?.[way > 0 ? bisect(stops, step + 1) : bisect(stops, step) - 1];
  moveCursor(next ?? step + way);
}

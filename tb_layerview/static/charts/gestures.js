// The pointer and the keyboard on a chart.

import { cursorStep, domain, moveCursor, resetZoom, zoomBy, zoomTo, zoomValues } from "../actions.js";
import { h } from "../dom.js";
import { bisect } from "../model/sorted.js";
import { state, update } from "../state.js";
import { hideTip, showTip } from "./tooltip.js";

/** @typedef {import("./chart.js").Chart} Chart */

const DRAG_PIXELS = 5;
/** A drag along the steps wavers, so one along the values has to be longer. */
const RISE_PIXELS = 20;
const DOUBLE_CLICK_MS = 300;

/** @param {Chart} chart */
export function addPointer(chart) {
  const { canvas, surface } = chart;
  const selection = h("div", { class: "selection" });
  /** @type {number[] | null} */
  let anchor = null;
  let clicking = 0;
  const within = (/** @type {number} */ x) => {
    const area = chart.painted?.area;
    return area ? Math.min(Math.max(x, area.left), area.right) : x;
  };
  const release = () => {
    anchor = null;
    selection.remove();
  };

  /** The stretch of each axis that a drag to here would zoom to. @param {number} x @param {number} y */
  const dragged = (x, y) => {
    const { steps, valueAt, area } = chart.painted ?? {};
    if (!anchor || !area) return {};
    const sorted = (/** @type {number[]} */ ends) => ends.sort((a, b) => a - b);
    const heights = [anchor[1], y].map((at) => Math.min(Math.max(at, area.top), area.bottom));
    return {
      across: steps && Math.abs(x - anchor[0]) > DRAG_PIXELS ? sorted([anchor[0], x].map(within)) : undefined,
      down: valueAt && Math.abs(heights[1] - heights[0]) > RISE_PIXELS ? sorted(heights) : undefined,
    };
  };
  /** @param {number} x @param {number} y */
  const click = (x, y) => {
    const { steps, click } = chart.painted ?? {};
    if (click?.(x, y)) hideTip();
    else if (steps) moveCursor(steps.invert(within(x)));
  };

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    clearTimeout(clicking);
    anchor = [event.offsetX, event.offsetY];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const { steps, tip, area } = chart.painted ?? {};
    const x = within(offsetX);
    if (steps) update({ hover: Math.round(steps.invert(x)) });
    showTip(surface, tip?.(x, offsetY), x, offsetY);
    const { across, down } = dragged(offsetX, offsetY);
    if (!area || !(across || down)) return selection.remove();
    const [left, right] = across ?? [area.left, area.right];
    const [top, bottom] = down ?? [area.top, area.bottom];
    selection.style.cssText = `left:${left}px;width:${right - left}px;top:${top}px;height:${bottom - top}px`;
    surface.append(selection);
  });
  canvas.addEventListener("pointerup", ({ offsetX, offsetY }) => {
    const [start, painted, { across, down }] = [anchor, chart.painted, dragged(offsetX, offsetY)];
    release();
    if (!start || !painted) return;
    const { steps, valueAt } = painted;
    if (across && steps) zoomTo(steps.invert(across[0]), steps.invert(across[1]));
    if (down && valueAt) zoomValues(chart.spec.title, valueAt(down[1]), valueAt(down[0]));
    if (down || Math.abs(offsetX - start[0]) > DRAG_PIXELS) return;
    // This click may lead away, before the second one of a double click could end the zoom.
    if (state.zoom.length && steps && painted.rows)
      clicking = setTimeout(click, DOUBLE_CLICK_MS, offsetX, offsetY);
    else click(offsetX, offsetY);
  });
  canvas.addEventListener("pointercancel", release);
  canvas.addEventListener("pointerleave", () => {
    update({ hover: null });
    hideTip();
  });
  canvas.addEventListener("dblclick", () => {
    clearTimeout(clicking);
    resetZoom();
  });
  canvas.addEventListener("wheel", (event) => {
    // The plain wheel scrolls the page. A pinch on a touchpad arrives with Ctrl held.
    const steps = chart.painted?.steps;
    if (!steps || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    zoomBy(2 ** (Math.max(Math.min(event.deltaY, 100), -100) / 200), steps.invert(within(event.offsetX)));
  });
}

/** @param {Chart} chart */
export function addKeys(chart) {
  const { surface } = chart;
  let [row, column] = [0, 0];
  surface.addEventListener("blur", hideTip);
  surface.addEventListener("keydown", (event) => {
    const painted = chart.painted;
    if (event.target !== surface || !painted || event.ctrlKey || event.metaKey || event.altKey) return;
    const { area, rows = 0, columns = 0 } = painted;
    const spot = () => [
      columns
        ? area.left + ((column + 0.5) / columns) * (area.right - area.left)
        : Math.min(Math.max(painted.steps?.at(cursorStep()) ?? area.right, area.left), area.right),
      area.top + ((row + 0.5) / (rows || 1)) * (area.bottom - area.top),
    ];
    const [from, to] = domain();
    const pan = (/** @type {number} */ way) =>
      zoomTo(from + (way * (to - from)) / 4, to + (way * (to - from)) / 4);
    const sideways = (/** @type {number} */ way) => {
      if (columns) column = Math.min(Math.max(column + way, 0), columns - 1);
      else if (event.shiftKey) pan(way);
      else stepOn(way, painted.stops);
    };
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
      0: resetZoom,
      Enter: () => painted.click?.(spot()[0], columns && event.shiftKey ? area.bottom + 1 : spot()[1]),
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

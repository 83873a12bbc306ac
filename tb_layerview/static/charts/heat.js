// Heat maps: layers down, steps across, and a colour scale with its legend.

import { number } from "../model/format.js";
import { label, shortened } from "./drawing.js";
import { channels, color, DIVERGING, SEQUENTIAL } from "./palette.js";
import { linear, logarithmic, range } from "./scales.js";

/**
 * @typedef {import("./drawing.js").Area} Area
 * @typedef {object} Shades
 * @property {import("./scales.js").Scale} scale from values to 0..255
 * @property {number[][]} ramp
 * @property {boolean} zeroApart whether zero has a colour of its own, as it must on a log scale
 * @typedef {{steps: ArrayLike<number>, rows: number, value: (row: number, column: number) => number}} Cells
 *   a value is NaN where there is none, and Infinity where the tensor was not finite
 */

export const LEGEND_HEIGHT = 22;

/** @param {ArrayLike<number>[]} values @param {"log" | "share" | "ratio"} type @returns {Shades} */
export function shadesFor(values, type) {
  const [low, high] = range(values, (value) => value > 0);
  if (type === "share") return { scale: linear([0, 1], 0, 255), ramp: SEQUENTIAL, zeroApart: false };
  if (type === "ratio") {
    const most = low <= high ? Math.max(high, 1 / low, 1.25) : 2;
    return { scale: logarithmic([1 / most, most], 0, 255, 0), ramp: DIVERGING, zeroApart: true };
  }
  // At least a decade, so that noise does not look like an event.
  const widen = Math.sqrt(Math.max((10 * low) / high, 1));
  const span = low <= high ? [low / widen, high * widen] : [1, 10];
  return { scale: logarithmic(span, 0, 255, 0), ramp: SEQUENTIAL, zeroApart: true };
}

/**
 * Each cell reaches half way to its neighbours. Rows that share a pixel show the largest of them.
 * @param {CanvasRenderingContext2D} context @param {Area} area @param {Cells} cells
 * @param {(step: number) => number} x @param {Shades} shades
 */
export function drawCells(context, area, cells, x, shades) {
  const { steps, rows } = cells;
  const ratio = context.getTransform().a;
  const width = Math.max(Math.round((area.right - area.left) * ratio), 1);
  const height = Math.max(Math.min(rows, Math.floor((area.bottom - area.top) * ratio)), 1);
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const colors = colorsOf(cells, height, shades);
  const last = steps.length - 1;
  const edges = Array.from({ length: last + 2 }, (_, i) => {
    const outer = last ? 0 : 6;
    const at =
      i === 0 ? x(steps[0]) - outer : i > last ? x(steps[last]) + outer : (x(steps[i - 1]) + x(steps[i])) / 2;
    return Math.min(Math.max(Math.round((at - area.left) * ratio), 0), width);
  });
  for (let line = 0; line < height; line++) {
    for (let column = 0; column <= last; column++) {
      const fill = colors[line * steps.length + column];
      for (let at = edges[column]; at < edges[column + 1]; at++) pixels[line * width + at] = fill;
    }
  }
  const source = new OffscreenCanvas(width, height);
  source.getContext("2d")?.putImageData(image, 0, 0);
  context.imageSmoothingEnabled = false;
  context.drawImage(source, area.left, area.top, area.right - area.left, area.bottom - area.top);
  const pitch = (area.bottom - area.top) / rows;
  context.fillStyle = color("background");
  for (let row = 1; row < rows && pitch >= 9; row++) {
    context.fillRect(area.left, Math.round(area.top + row * pitch), area.right - area.left, 1 / ratio);
  }
}

/** @type {WeakMap<Cells, {key: string, colors: Uint32Array}>} Zooming draws the same cells on every frame. */
const colored = new WeakMap();

/** The pixel of each cell, in `height` lines. @param {Cells} cells @param {number} height @param {Shades} shades */
function colorsOf(cells, height, { scale, ramp, zeroApart }) {
  const key = [height, scale.invert(0), scale.invert(255), color("zero")].join();
  const known = colored.get(cells);
  if (known?.key === key) return known.colors;
  const { steps, rows, value } = cells;
  const pack = (/** @type {number[]} */ [r, g, b]) => (255 << 24) | (b << 16) | (g << 8) | r;
  const packed = ramp.map(pack);
  const [nonFinite, zero] = ["nonfinite", "zero"].map((name) => pack(channels(color(name))));
  const colors = new Uint32Array(height * steps.length);
  for (let line = 0; line < height; line++) {
    const [start, stop] = [line, line + 1].map((at) => Math.floor((at * rows) / height));
    for (let column = 0; column < steps.length; column++) {
      let most = Number.NaN;
      for (let row = start; row < stop; row++) {
        const cell = value(row, column);
        if (cell > most || Number.isNaN(most)) most = cell;
      }
      if (Number.isNaN(most)) continue;
      const shade = packed[Math.min(Math.max(Math.round(scale.at(most)), 0), 255)];
      colors[line * steps.length + column] =
        most === Infinity ? nonFinite : most === 0 && zeroApart ? zero : shade;
    }
  }
  colored.set(cells, { key, colors });
  return colors;
}

/** As many of the rows' names as fit, left of the area.
 * @param {CanvasRenderingContext2D} context @param {Area} area @param {string[]} names */
export function drawRowNames(context, area, names) {
  const pitch = (area.bottom - area.top) / names.length;
  const every = Math.ceil(9.9 / pitch);
  for (let row = every >> 1; row < names.length; row += every) {
    const y = area.top + (row + 0.5) * pitch;
    label(
      context,
      shortened(context, names[row], area.left - 10),
      area.left - 7,
      y + 0.5,
      "right",
      color("text"),
    );
    if (every > 1) context.fillRect(area.left - 4, Math.floor(y), 4, 1);
  }
}

/** @param {Area} area @param {number} rows @param {number} y */
export function rowAt(area, rows, y) {
  const row = Math.floor(((y - area.top) / (area.bottom - area.top)) * rows);
  return row >= 0 && row < rows ? row : undefined;
}

/** The legend, below the area's x axis. @param {CanvasRenderingContext2D} context @param {Area} area @param {Shades} shades */
export function drawLegend(context, area, { scale, ramp, zeroApart }) {
  const y = area.bottom + 29;
  let x = area.left;
  const write = (/** @type {string} */ text, /** @type {number} */ after) => {
    label(context, text, x, y + 0.5);
    x += Math.ceil(context.measureText(text).width) + after;
  };
  const block = (/** @type {string} */ fill, /** @type {number} */ width) => {
    context.fillStyle = fill;
    context.fillRect(x, y - 4, width, 8);
    x += width;
  };
  const length = Math.min(Math.max(Math.round(area.right - area.left - 190), 30), 140);
  write(number(scale.invert(0), 2), 4);
  for (let i = 0; i < length; i++) block(`rgb(${ramp[Math.round((i / (length - 1)) * 255)]})`, 1);
  x += 4;
  write(number(scale.invert(255), 2), 12);
  for (const [name, text] of [...(zeroApart ? [["zero", "0"]] : []), ["nonfinite", "NaN/Inf"]]) {
    block(color(name), 8);
    x += 4;
    write(text, 10);
  }
}

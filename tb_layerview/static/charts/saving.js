// A chart as a file.

import { h } from "../dom.js";
import { csv } from "../model/format.js";
import { labelOf, state } from "../state.js";
import { FONT, label } from "./drawing.js";
import { color, runColor } from "./palette.js";

const HEADING = 40;

/** Saves the picture under its title and the names of its runs. @param {string} title @param {HTMLCanvasElement} source */
export function savePng(title, source) {
  const ratio = source.width / source.clientWidth;
  const canvas = h("canvas", { width: source.width, height: source.height + Math.round(HEADING * ratio) });
  const context = canvas.getContext("2d");
  if (!context) return;
  context.fillStyle = color("background");
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(source, 0, canvas.height - source.height);
  context.scale(ratio, ratio);
  context.font = FONT.replace("10px", "12px");
  label(context, title, 6, 16, "left", color("text"));
  context.font = FONT;
  let x = 6;
  for (const { name } of state.loaded) {
    label(context, `● ${labelOf(name)}`, x, 31, "left", runColor(name));
    x += context.measureText(`● ${labelOf(name)}`).width + 10;
  }
  canvas.toBlob((blob) => blob && download(title, "png", blob));
}

/** @param {string} title @param {(string | number)[][]} rows */
export function saveCsv(title, rows) {
  download(title, "csv", new Blob([csv(rows)], { type: "text/csv" }));
}

/** @param {string} title @param {string} extension @param {Blob} blob */
function download(title, extension, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: `${title.replace(/[^\p{L}\p{N}]+/gu, "_").slice(0, 120)}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

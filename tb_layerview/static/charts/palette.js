// Colours. Those of the theme are defined in styles/theme.css.

import { colorSlot } from "../actions.js";
import { state } from "../state.js";

/** @type {Map<string, string>} */
const resolved = new Map();

/** A colour of the theme, such as "text", "muted", "grid" or "nonfinite". @param {string} name */
export function color(name) {
  const key = `${state.dark}${name}`;
  if (!resolved.has(key)) {
    const both = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
    resolved.set(key, both.match(/#\w+/g)?.[Number(state.dark)] ?? "");
  }
  return resolved.get(key) ?? "";
}

/** The `index`th of eight colours that people with colour blindness can tell apart. @param {number} index */
export const seriesColor = (index) => color(`series-${index % 8}`);

/** @param {string} name */
export const runColor = (name) => seriesColor(colorSlot(name));

/** @param {string} hex such as "#1a2b3c" @returns {number[]} */
export const channels = (hex) => [1, 3, 5].map((at) => Number.parseInt(hex.slice(at, at + 2), 16));

/** 256 colours through the stops, as red, green and blue. @param {string[]} stops */
function ramp(stops) {
  const points = stops.map(channels);
  return Array.from({ length: 256 }, (_, i) => {
    const at = (i / 255) * (points.length - 1);
    const low = Math.min(Math.floor(at), points.length - 2);
    return points[low].map((value, c) => Math.round(value + (points[low + 1][c] - value) * (at - low)));
  });
}

// Lightness rises steadily along the first, so it reads the same in grey.
export const SEQUENTIAL = ramp(["#1c1646", "#2c4a86", "#22798e", "#35a680", "#97cf58", "#f6ea6b"]);
const DIVERGING = ramp(["#16467f", "#5f9ccb", "#ececec", "#e9a84c", "#8a4a08"]);
const DIVERGING_DARK = ramp(["#9cd0ff", "#3f7db5", "#3a3e45", "#b57a24", "#ffd68a"]);

/** Its middle, which means no difference, is close to the background. */
export const diverging = () => (state.dark ? DIVERGING_DARK : DIVERGING);

/** From the first block to the last, in shades that show on the background. @param {number} share */
export const depthColor = (share) => `rgb(${SEQUENTIAL[Math.round((state.dark ? 75 : 25) + share * 180)]})`;

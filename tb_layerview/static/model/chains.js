// A sampler's figures in words, from the answer of `_tab/chains`.

import { counted, number, percent, whole } from "./format.js";

/**
 * @typedef {{name: string, shape: number[], size: number, chains: number, elements: number[]}} Parameter
 *   `elements` are the flat positions whose draws are stored
 * @typedef {{parameters: Parameter[], stats: string[]}} Sampler
 * @typedef {{text: string, doubtful?: boolean}} Figure
 *
 * @typedef {object} Convergence As in `_core/draws.py`; NaN and Infinity arrive as strings.
 * @property {string} name
 * @property {number} draws
 * @property {number | string} r_hat
 * @property {number | string} ess_bulk
 * @property {number | string} ess_tail
 * @property {number[]} worst
 * @property {number} examined
 * @property {number} thinning
 */

// The limits that ArviZ warns at.
export const R_HAT = 1.01;
export const ESS_A_CHAIN = 100;
const BFMI = 0.3;

/** As in "[2, 0]". @param {number[]} shape @param {number} position */
export function indexText(shape, position) {
  const stride = (/** @type {number} */ axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1);
  return `[${shape.map((size, axis) => Math.floor(position / stride(axis)) % size).join(", ")}]`;
}

/** The flat position of an index. @param {number[]} shape @param {number[]} index */
export const positionOf = (shape, index) =>
  index.reduce((position, at, axis) => position * shape[axis] + at, 0);

/** @param {number} value */
export const rHatText = (value) => (value < 10 ? value.toFixed(3) : number(value));

/** @param {number} value */
export const essText = (value) => (value >= 10 ? whole(value) : number(value, 2));

/** Diagnostics are worked out within a budget, so in a live run they lag. @param {{draws: number}} found @param {number} draws */
const age = (found, draws) =>
  found.draws < draws ? ` after ${whole(found.draws)} of the ${whole(draws)} draws` : "";

/** @param {any} summary @returns {Figure[]} */
export function samplerFigures({ chains, draws, warmup, every, divergences, bfmi }) {
  const after = warmup ? ` after ${whole(warmup)} of warm-up` : "";
  /** @type {Figure[]} */
  const figures = [{ text: `${counted(chains, "chain")}, ${counted(draws, "draw")} each${after}` }];
  if (every > 1) figures.push({ text: `1 draw in ${whole(every)} is logged and counted` });
  if (divergences !== undefined && draws) {
    const share = divergences ? ` (${percent(divergences / (chains * draws))})` : "";
    figures.push({ text: `${counted(divergences, "divergence")}${share}`, doubtful: divergences > 0 });
  }
  if (bfmi) {
    const least = Math.min(...bfmi.values.map(Number));
    const thinned = bfmi.thinning > 1 ? `, on 1 draw in ${bfmi.thinning}` : "";
    const text = `least E-BFMI ${number(least, 2)}${age(bfmi, draws)}${thinned}`;
    figures.push({ text, doubtful: !(least >= BFMI) });
  }
  return figures;
}

/** A parameter's latest diagnostics, and what they rest on.
 * @param {Parameter} parameter @param {any} summary @returns {Figure[]} */
export function parameterFigures({ name, shape, size, elements }, { chains, latest, lengths }) {
  /** @type {Convergence | undefined} */
  const found = latest.find((/** @type {Convergence} */ entry) => entry.name === name);
  /** @type {Figure[]} */
  const figures = [];
  if (found) {
    const [rHat, bulk, tail] = [found.r_hat, found.ess_bulk, found.ess_tail].map(Number);
    const at = (/** @type {number} */ i) => (size > 1 ? ` at ${indexText(shape, found.worst[i])}` : "");
    const enough = ESS_A_CHAIN * chains;
    const when = age(found, lengths[latest.indexOf(found)]);
    if (chains > 1)
      figures.push({ text: `R-hat ${rHatText(rHat)}${at(0)}${when}`, doubtful: !(rHat <= R_HAT) });
    figures.push({
      text: `bulk ESS ${essText(bulk)}${at(1)}${chains > 1 ? "" : when}`,
      doubtful: !(bulk >= enough),
    });
    figures.push({ text: `tail ESS ${essText(tail)}${at(2)}`, doubtful: !(tail >= enough) });
    const among = found.examined < size ? `a subset: ${whole(found.examined)} of` : "all";
    if (size > 1) figures.push({ text: `worst of ${among} ${whole(size)} elements` });
    if (found.thinning > 1) figures.push({ text: `on thinned draws: 1 in ${whole(found.thinning)}` });
  }
  if (elements.length < size) figures.push({ text: `traces kept of ${counted(elements.length, "element")}` });
  return figures;
}

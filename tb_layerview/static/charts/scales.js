// Scales map values to pixels, and choose their own ticks.

import { compact, number, whole } from "../model/format.js";

/**
 * @typedef {{value: number, label: string, offset?: number}} Tick the label leaves out any `offset`
 * @typedef {object} Scale
 * @property {(value: number) => number} at
 * @property {(pixel: number) => number} invert
 * @property {(count: number) => Tick[]} ticks about so many
 * @property {number[]} [breaks] the pixels where the bulk gives way to a tail
 */

const LONGEST_LABEL = 7;

/** The least and greatest finite values that pass `admit`; infinities the wrong way round if none do.
 * @param {Iterable<ArrayLike<number>>} arrays @param {(value: number) => boolean} [admit] @returns {[number, number]} */
export function range(arrays, admit) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (let i = 0; i < values.length; i++) {
      const value = values[i];
      if (!Number.isFinite(value) || (admit && !admit(value))) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return [low, high];
}

/** A range with room around it, and never an empty one. @param {number[]} span @returns {[number, number]} */
export function padded([low, high], share = 0.06) {
  if (!(low <= high)) return [0, 1];
  const room = (high - low) * share || (low < high ? 0 : Math.abs(low) * 0.1 || 1);
  return [low - room, high + room];
}

/** A range so wide that what hardly changes looks constant. @param {number[]} span @returns {number[]} */
export function steady([low, high]) {
  const [middle, least] = [(low + high) / 2, Math.abs(low + high) / 2e4];
  return high - low < least ? [middle - 200 * least, middle + 200 * least] : [low, high];
}

/** @param {number[]} span @param {number} from @param {number} to pixels @returns {Scale} */
export function linear([low, high], from, to) {
  const slope = (to - from) / (high - low);
  return {
    at: (value) => from + (value - low) * slope,
    invert: (pixel) => low + (pixel - from) / slope,
    ticks(count) {
      const gap = roundGap((high - low) / count);
      const values = multiples(low, high, gap);
      const digitsOf = (/** @type {number} */ size) =>
        Math.min(Math.max(Math.floor(Math.log10(size)) - Math.floor(Math.log10(gap)) + 1, 1), 15);
      const digits = digitsOf(Math.max(Math.abs(low), Math.abs(high)));
      const plain = values.map((value) => ({ value, label: number(value, digits) }));
      if (digits < 4 || plain.every(({ label }) => label.length <= LONGEST_LABEL)) return plain;
      const coarse = 10 ** Math.ceil(Math.log10(high - low));
      const offset = Number((Math.round((low + high) / 2 / coarse) * coarse).toPrecision(15));
      const rest = (/** @type {number} */ value) => Math.round((value - offset) / gap) * gap;
      return values.map((value) => ({ value, offset, label: number(rest(value), 4) }));
    },
  };
}

/** A linear scale whose ticks are whole numbers. @param {number[]} span @param {number} from @param {number} to @returns {Scale} */
export function counting([low, high], from, to) {
  return {
    ...linear([low, high], from, to),
    ticks(count) {
      const gap = Math.max(roundGap((high - low) / count), 1);
      const label = gap >= 1000 && high / gap < 100 ? compact : whole;
      return multiples(low, high, gap).map((value) => ({ value, label: label(value) }));
    },
  };
}

/** @param {number[]} span above zero @param {number} from @param {number} to @returns {Scale} */
export function logarithmic([low, high], from, to, room = 0.06) {
  const decades = padded([Math.log10(low), Math.log10(high)], room);
  const inner = linear(decades, from, to);
  return {
    at: (value) => inner.at(value <= 0 ? decades[0] : Math.log10(value)),
    invert: (pixel) => 10 ** inner.invert(pixel),
    ticks: (count) => decadeTicks(decades, count),
  };
}

/** Ticks for the values from 10**low to 10**high. @param {number[]} decades @param {number} count @returns {Tick[]} */
export function decadeTicks([low, high], count) {
  if (high - low < 0.8) return linear([10 ** low, 10 ** high], 0, 1).ticks(count);
  const gap = Math.max(Math.round((high - low) / count), 1);
  const leads = (high - low) * 2 < count || high - low < 2 ? [1, 3] : [1];
  return multiples(Math.floor(low), high, gap)
    .flatMap((power) => leads.map((lead) => lead * 10 ** power))
    .filter((value) => value >= 10 ** low && value <= 10 ** high)
    .map((value) => ({ value, label: number(value, 1) }));
}

/**
 * Linear over the bulk. Extremes far beyond it get a compressed margin, so that one outlier neither
 * flattens the picture nor leaves it.
 * @param {number[]} bulk @param {number[]} extremes @param {number} from @param {number} to @returns {Scale}
 */
export function withTails(bulk, [least, most], from, to) {
  const width = bulk[1] - bulk[0];
  if (!(width > 0)) return linear(padded([least, most]), from, to);
  const far = [bulk[0] - least > width * 0.6, most - bulk[1] > width * 0.6];
  const [low, high] = padded([far[0] ? bulk[0] : least, far[1] ? bulk[1] : most], 0.04);
  const margin = (to - from) * 0.15;
  const [start, end] = [from + (far[0] ? margin : 0), to - (far[1] ? margin : 0)];
  const inner = linear([low, high], start, end);
  const squeeze = (/** @type {number} */ distance, /** @type {number} */ limit) =>
    margin * 0.85 * Math.min(Math.log1p(distance / width) / Math.log1p(limit / width), 1.1);
  return {
    at(value) {
      if (far[0] && value < low) return start - squeeze(low - value, low - least);
      if (far[1] && value > high) return end + squeeze(value - high, most - high);
      return inner.at(value);
    },
    invert(pixel) {
      const stretch = (/** @type {number} */ pixels, /** @type {number} */ limit) =>
        width * Math.expm1(Math.min(pixels / margin / 0.85, 1.1) * Math.log1p(limit / width));
      if (far[0] && (start - pixel) / margin > 0) return low - stretch(start - pixel, low - least);
      if (far[1] && (pixel - end) / margin > 0) return high + stretch(pixel - end, most - high);
      return inner.invert(pixel);
    },
    ticks(count) {
      const ticks = inner.ticks(count);
      const { offset } = ticks[0] ?? {};
      const digits = Math.max(Math.ceil(Math.log10(Math.abs(low - (offset ?? 0)) / width)) + 1, 2);
      const ends = [least, most].filter((_, i) => far[i]);
      const outer = ends.map((value) => ({ value, offset, label: number(value - (offset ?? 0), digits) }));
      return [...outer, ...ticks];
    },
    breaks: [start, end].filter((_, i) => far[i]),
  };
}

/** @param {number} rough */
function roundGap(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * (rough / power > 7 ? 10 : rough / power > 3.2 ? 5 : rough / power > 1.4 ? 2 : 1);
}

/** @param {number} low @param {number} high @param {number} gap */
function multiples(low, high, gap) {
  const first = Math.ceil(low / gap - 1e-9);
  const length = Math.min(Math.floor(high / gap + 1e-9) - first + 1, 100);
  // Adding zero turns -0, which would be labelled with its sign, into 0.
  return Array.from({ length }, (_, i) => (first + i) * gap + 0);
}

// The overview's statistics, and the rows that it has for the tree as it is folded.

import { descendants, filtered, hasSublayers } from "./layers.js";

/** @typedef {import("./layers.js").Model} Model @typedef {import("./layers.js").ModelNode} ModelNode */
/** @typedef {{label: string, kind?: string, scale: "log" | "share", remark?: string, ofUnits?: boolean}} Statistic */

/** By the names that `_tab/overview` takes. One without a `kind` rests on all kinds.
 * @type {Record<string, Statistic>} */
export const STATISTICS = {
  gradient_rms: { label: "Gradient RMS", kind: "gradients", scale: "log" },
  update_ratio: { label: "Update-to-weight ratio", kind: "updates", scale: "log" },
  weight_rms: { label: "Weight RMS", kind: "weights", scale: "log" },
  drift: {
    label: "Change since step 0",
    kind: "weights",
    scale: "log",
    remark: "estimated from a fixed sample",
  },
  relative_drift: {
    label: "Change since step 0, over weight norm",
    kind: "weights",
    scale: "log",
    remark: "estimated from a fixed sample",
  },
  activation_std: { label: "Activation std", kind: "activations", scale: "log" },
  dead: { label: "Share of dead units", kind: "activations", scale: "share", ofUnits: true },
  saturated: { label: "Share of saturated units", kind: "activations", scale: "share", ofUnits: true },
  zeros: { label: "Share of zeros in activations", kind: "activations", scale: "share" },
  weight_zeros: { label: "Share of zeros in weights", kind: "weights", scale: "share" },
  nonfinite: { label: "Non-finite count", scale: "log" },
};

/** A layer has a row in the overview if it has any of these. @param {Model} model @param {string} statistic */
export function kindsOf(model, statistic) {
  const { kind } = STATISTICS[statistic];
  return kind ? [kind] : [...model.kinds.keys()];
}

/** The `chosen` statistic, or else the first that the runs have data for. @param {Model} model @param {string} chosen */
export function statisticFor(model, chosen) {
  if (Object.hasOwn(STATISTICS, chosen)) return chosen;
  const names = Object.keys(STATISTICS);
  return names.find((name) => kindsOf(model, name).some((kind) => model.root.kinds.has(kind))) ?? names[0];
}

/**
 * A row for each layer that is folded or has no layers below it, and for the weights that lie beside layers.
 * @param {Model} model @param {string} statistic @param {{scope: string, filter: string, collapsed: string[]}} view
 */
export function overviewRows(model, statistic, { scope, filter, collapsed }) {
  const top = model.find(scope) ?? model.root;
  const { kept } = filtered(model, filter);
  const closed = new Set(collapsed);
  const open = (/** @type {ModelNode} */ node) => hasSublayers(node) && !closed.has(node.path);
  const hasData = (/** @type {ModelNode} */ node) =>
    STATISTICS[statistic].ofUnits
      ? node.judged
      : kindsOf(model, statistic).some((kind) => node.kinds.has(kind));
  const rows = descendants(top, open).filter((node) => !open(node) && kept.has(node.path) && hasData(node));
  return rows.length || !top.path || !kept.has(top.path) || !hasData(top) ? rows : [top];
}

// The overview's statistics, and the rows that it has for the tree as it is folded.

import { descendants, filtered, hasSublayers } from "./layers.js";

/** @typedef {import("./layers.js").Model} Model @typedef {import("./layers.js").ModelNode} ModelNode */
/** @typedef {{label: string, kinds: string[], scale: "log" | "share", remark?: string, ofUnits?: boolean}} Statistic */

/** By the names that `_tab/overview` takes. A layer has a row if it has any of `kinds`.
 * @type {Record<string, Statistic>} */
export const STATISTICS = {
  gradient_rms: { label: "Gradient RMS", kinds: ["gradients"], scale: "log" },
  update_ratio: { label: "Update-to-weight ratio", kinds: ["updates"], scale: "log" },
  weight_rms: { label: "Weight RMS", kinds: ["weights"], scale: "log" },
  drift: {
    label: "Change since step 0",
    kinds: ["weights"],
    scale: "log",
    remark: "estimated from a fixed sample",
  },
  relative_drift: {
    label: "Change since step 0, over weight norm",
    kinds: ["weights"],
    scale: "log",
    remark: "estimated from a fixed sample",
  },
  activation_std: { label: "Activation std", kinds: ["activations"], scale: "log" },
  dead: { label: "Share of dead units", kinds: ["activations"], scale: "share", ofUnits: true },
  saturated: { label: "Share of saturated units", kinds: ["activations"], scale: "share", ofUnits: true },
  zeros: { label: "Share of zeros in activations", kinds: ["activations"], scale: "share" },
  weight_zeros: { label: "Share of zeros in weights", kinds: ["weights"], scale: "share" },
  nonfinite: {
    label: "Non-finite count",
    kinds: ["weights", "gradients", "updates", "activations"],
    scale: "log",
  },
};

/** The `chosen` statistic, or else the first that the runs have data for. @param {Model} model @param {string} chosen */
export function statisticFor(model, chosen) {
  if (Object.hasOwn(STATISTICS, chosen)) return chosen;
  const names = Object.keys(STATISTICS);
  return names.find((name) => STATISTICS[name].kinds.some((kind) => model.root.kinds.has(kind))) ?? names[0];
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
      : STATISTICS[statistic].kinds.some((kind) => node.kinds.has(kind));
  const rows = descendants(top, open).filter((node) => !open(node) && kept.has(node.path) && hasData(node));
  return rows.length || !top.path || !kept.has(top.path) || !hasData(top) ? rows : [top];
}

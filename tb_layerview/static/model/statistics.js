// The overview's statistics, and the rows and maps that it has for the tree as it is folded.

import { lineage, sublayers } from "./layers.js";

/** @typedef {import("./outline.js").Outline} Outline */
/** @typedef {import("./layers.js").Model} Model @typedef {import("./layers.js").ModelNode} ModelNode */
/** @typedef {{label: string, kind?: string, scale: "log" | "share", remark?: string, ofUnits?: boolean}} Statistic */

const DRIFT = /** @type {const} */ ({
  kind: "weights",
  scale: "log",
  remark: "estimated from a fixed sample",
});
/** By the names that `_tab/overview` takes. One without a `kind` rests on all kinds.
 * @type {Record<string, Statistic>} */
export const STATISTICS = {
  gradient_peak: { label: "Gradient norm, every step", kind: "gradients", scale: "log" },
  gradient_rms: { label: "Gradient RMS", kind: "gradients", scale: "log" },
  gradient_norm: { label: "Gradient norm at snapshots", kind: "gradients", scale: "log" },
  update_ratio: { label: "Update-to-weight ratio", kind: "updates", scale: "log" },
  weight_rms: { label: "Weight RMS", kind: "weights", scale: "log" },
  drift: { label: "Change since step 0", ...DRIFT },
  relative_drift: { label: "Change since step 0, over weight norm", ...DRIFT },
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

/** @param {Model} model @param {string} statistic @param {ModelNode} node */
function hasData(model, statistic, node) {
  if (statistic === "gradient_peak") return !!node.peaked;
  return STATISTICS[statistic].ofUnits
    ? !!node.judged
    : kindsOf(model, statistic).some((kind) => node.kinds.has(kind));
}

/** The `chosen` statistic, or else the first that the runs have data for. @param {Model} model @param {string} chosen */
export function statisticFor(model, chosen) {
  if (Object.hasOwn(STATISTICS, chosen)) return chosen;
  return Object.keys(STATISTICS).find((name) => hasData(model, name, model.root)) ?? "gradient_rms";
}

/**
 * A row for each row of the tree that is not open, and for the weights and outputs of those that are.
 * @param {Model} model @param {Outline} outline @param {string} statistic
 */
export function overviewRows(model, { rows, top, kept, shown }, statistic) {
  const has = (/** @type {ModelNode} */ node) => kept.has(node) && hasData(model, statistic, node);
  const kinds = kindsOf(model, statistic).filter((kind) => model.kinds.get(kind)?.of_weights === false);
  const hasOutput = (/** @type {ModelNode} */ node) =>
    [...node.inRun.values()].some((own) =>
      STATISTICS[statistic].ofUnits ? own.judged : own.series?.some(([kind]) => kinds.includes(kind)),
    );
  const beside = (/** @type {ModelNode} */ node) =>
    node.children.filter(
      (child) => child.role !== "layer" && has(child) && !(node.holdsBlocks && hasOutput(child)),
    );
  const found = rows.flatMap(({ chain, node, open }) => {
    const candidates = chain.filter((each) => has(each) && lineage(each).includes(top));
    if (!open)
      return node === top && !sublayers(top).length
        ? []
        : (candidates.findLast(hasOutput) ?? candidates.slice(-1));
    const own = candidates.findLast((each) => hasOutput(each) && shown.has(each) && !each.holdsBlocks);
    return candidates.length ? [own ?? [], beside(node)].flat() : [];
  });
  if (!top.path) return [...beside(top), ...found];
  if (found.length) return found;
  const parts = beside(top);
  return has(top) && (hasOutput(top) || !parts.length) ? [top, ...parts] : parts;
}

/** The outermost stacks on view, each with those of its blocks and roles that have the statistic.
 * @param {Model} model @param {Outline} outline @param {string} statistic */
export function mapsOf(model, { top, kept }, statistic) {
  const outer = new Set(lineage(top));
  const has = (/** @type {ModelNode | undefined} */ node) =>
    !!node && kept.has(node) && hasData(model, statistic, node);
  return model.stacks.flatMap((stack) => {
    const isOutermost = (/** @type {ModelNode} */ block) =>
      !outer.has(block) && lineage(block.up).every((above) => outer.has(above) || !above.stack);
    const positions = [...stack.blocks.keys()].filter(
      (i) => has(stack.blocks[i]) && isOutermost(stack.blocks[i]),
    );
    const roles = stack.roles.filter((role) => role.innermost && positions.some((i) => has(role.layers[i])));
    return roles.length ? [{ stack, positions, roles }] : [];
  });
}

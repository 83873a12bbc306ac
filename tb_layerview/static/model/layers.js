// The layers of the selected runs as one tree, and the parts of it that are on view.

/** @typedef {import("./run.js").Run} Run @typedef {import("./run.js").RunNode} RunNode */

/**
 * @typedef {object} Place
 * @property {string} name
 * @property {string} parent
 * @property {number} depth
 * @property {ModelNode[]} children
 * @property {Map<string, RunNode>} inRun each run's own node, by the run's name
 * @property {Set<string>} kinds those recorded here or below
 * @typedef {RunNode & Place} ModelNode
 *
 * @typedef {object} Model
 * @property {Map<string, import("./run.js").Kind>} kinds all that the server knows, in the order shown
 * @property {ModelNode} root
 * @property {ModelNode[]} nodes parents first, without the root
 * @property {string[]} byPosition the runs whose layers were matched by position
 * @property {(run: string, kind: string) => string[]} splits
 * @property {(path: string, run?: string) => ModelNode | undefined} find
 */

/** The kind that a picture, a shape and a tie are shown with. */
export const WEIGHTS = "weights";

/** @param {string} path @param {string} scope */
export const isWithin = (path, scope) => !scope || path === scope || path.startsWith(`${scope}/`);

/** @param {Run[]} runs @returns {Model} */
export function buildModel(runs) {
  const root = place({ path: "", role: "layer" }, -1);
  const byPath = new Map([["", root]]);
  /** @type {Map<string, Map<string, ModelNode>>} */
  const byRun = new Map();
  /** @type {Map<string, Set<string>>} */
  const splits = new Map();
  const byPosition = [];
  const reference = runs[0]?.layout.nodes ?? [];

  for (const run of runs) {
    const renumbered = differsOnlyInNumbering(reference, run.layout.nodes);
    if (renumbered) byPosition.push(run.name);
    const own = new Map();
    byRun.set(run.name, own);
    for (const [i, source] of run.layout.nodes.entries()) {
      let node = byPath.get(renumbered ? reference[i].path : source.path);
      if (!node) {
        const parent = byPath.get(parentOf(source.path)) ?? root;
        node = place(source, parent.depth + 1);
        parent.children.push(node);
        byPath.set(node.path, node);
      }
      node.inRun.set(run.name, source);
      own.set(source.path, node);
      node.judged ||= source.judged;
      for (const [kind, split] of source.series ?? []) {
        node.kinds.add(kind);
        splits.set(kind + run.name, (splits.get(kind + run.name) ?? new Set()).add(split));
      }
    }
  }

  const nodes = descendants(root, () => true);
  for (const node of nodes.toReversed()) {
    const parent = byPath.get(node.parent) ?? root;
    for (const kind of node.kinds) parent.kinds.add(kind);
    parent.judged ||= node.judged;
  }
  return {
    kinds: new Map(runs[0]?.layout.kinds.map((kind) => [kind.name, kind])),
    root,
    nodes,
    byPosition,
    splits: (run, kind) => [...(splits.get(kind + run) ?? [])],
    find: (path, run) => byRun.get(run ?? "")?.get(path) ?? byPath.get(path),
  };
}

/** The split to show of some kinds: the chosen one, or what the run has in its place.
 * @param {Model} model @param {string} run @param {string[]} kinds @param {string} chosen */
export function splitFor(model, run, kinds, chosen) {
  const splits = kinds.flatMap((kind) => model.splits(run, kind));
  return [chosen, "train"].find((split) => splits.includes(split)) ?? splits[0] ?? chosen;
}

/**
 * The nodes below `top`, parents first, without those below a node that is not `open`.
 * @param {ModelNode} top @param {(node: ModelNode) => boolean} open @param {ModelNode[]} found
 */
export function descendants(top, open, found = []) {
  for (const child of top.children) {
    found.push(child);
    if (open(child)) descendants(child, open, found);
  }
  return found;
}

/** A test for the filter box: any part of a path, with * and ? as in a glob, or a layer's type.
 * @param {string} filter @returns {(node: {path: string, type?: string}) => boolean} */
export function matcher(filter) {
  const text = filter.trim().toLowerCase();
  // Finding the pieces between stars in turn takes linear time, where one expression may not.
  const pieces = text
    .split("*")
    .map((piece) => new RegExp(piece.replace(/[.+^${}()|[\]\\]/g, "\\$&").replaceAll("?", "."), "i"));
  return (node) => {
    let rest = node.path;
    const inPath = pieces.every((piece) => {
      const match = piece.exec(rest);
      if (match) rest = rest.slice(match.index + match[0].length);
      return match;
    });
    return inPath || node.type?.toLowerCase() === text;
  };
}

/** The nodes that match the filter, with everything below and above them.
 * @param {Model} model @param {string} filter */
export function filtered(model, filter) {
  const matches = matcher(filter);
  const below = new Set();
  for (const node of model.nodes) if (below.has(node.parent) || matches(node)) below.add(node.path);
  const kept = new Set(below);
  for (const node of model.nodes.toReversed()) if (kept.has(node.path)) kept.add(node.parent);
  return { matching: /** @type {Set<string>} */ (below), kept: /** @type {Set<string>} */ (kept) };
}

/** @param {ModelNode} node */
export const hasSublayers = (node) => node.children.some((child) => child.role === "layer");

/** @param {string} path */
const parentOf = (path) => path.slice(0, Math.max(path.lastIndexOf("/"), 0));

/** @param {RunNode} source @param {number} depth @returns {ModelNode} */
function place(source, depth) {
  const name = source.path.slice(source.path.lastIndexOf("/") + 1);
  const parent = parentOf(source.path);
  return { ...source, name, parent, depth, children: [], inRun: new Map(), kinds: new Set() };
}

/** @param {RunNode[]} ours @param {RunNode[]} theirs */
function differsOnlyInNumbering(ours, theirs) {
  const bare = (/** @type {RunNode} */ node) => node.path.replace(/_\d+(?=\/|$)/g, "");
  const paths = new Set(ours.map((node) => node.path));
  return (
    ours.length === theirs.length &&
    theirs.some((node) => !paths.has(node.path)) &&
    theirs.every((node, i) => bare(node) === bare(ours[i]))
  );
}

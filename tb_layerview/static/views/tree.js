// The model's hierarchy. Selecting a node limits the overview and the sections to it.

import { goTo, navigation } from "../actions.js";
import { fill, h } from "../dom.js";
import { compact } from "../model/format.js";
import { descendants, filtered, hasSublayers, isWithin } from "../model/layers.js";
import { state, update, watch } from "../state.js";

/** @typedef {import("../model/layers.js").ModelNode} ModelNode */

export function treeView() {
  const tree = h("div", { role: "tree", "aria-label": "Layers", keydown: onKey, click: onClick });
  const empty = h("p", { class: "muted" }, "No layer matches the filter.");
  const all = h("button", { class: "plain whole-model", click: showAll });
  const fold = h("button", { class: "plain", click: foldAll });
  const element = h(
    "nav",
    { class: "tree", "aria-label": "Model" },
    h("div", { class: "tree-header" }, all, fold),
    tree,
    empty,
  );
  /** @type {ModelNode[]} */
  let nodes = [];
  let focused = "";
  const itemOf = (/** @type {string} */ path) =>
    /** @type {HTMLElement | undefined} */ (tree.children[nodes.findIndex((node) => node.path === path)]);
  const nodeOf = (/** @type {Event} */ event) =>
    nodes[[...tree.children].findIndex((item) => item.contains(/** @type {Node} */ (event.target)))];

  function rebuild() {
    const { root } = state.model;
    const { kept } = filtered(state.model, state.filter);
    const closed = new Set(state.collapsed);
    const hadFocus = tree.contains(document.activeElement);
    nodes = descendants(root, (node) => !closed.has(node.path)).filter(
      (node) => node.role === "layer" && kept.has(node.path),
    );
    fill(tree, ...nodes.map((node) => item(node, closed.has(node.path))));
    fill(all, h("span", {}, "Whole model"), h("span", { class: "params" }, paramsText(root)));
    fold.textContent = closed.size ? "Unfold" : "Fold";
    fold.hidden = !root.children.some(hasSublayers);
    element.hidden = !state.model.nodes.length;
    tree.hidden = !nodes.length;
    empty.hidden = nodes.length > 0 || !state.filter;
    select();
    if (hadFocus) itemOf(focused)?.focus();
  }

  function select() {
    const stop = itemOf(focused) ?? tree.children[0];
    all.setAttribute("aria-pressed", `${!state.scope}`);
    for (const [i, node] of nodes.entries()) {
      const item = /** @type {HTMLElement} */ (tree.children[i]);
      item.setAttribute("aria-selected", `${node.path === state.scope}`);
      item.classList.toggle("current", node.path === state.layer);
      item.tabIndex = item === stop ? 0 : -1;
    }
  }

  /** @param {ModelNode | undefined} node */
  function focus(node) {
    if (!node) return;
    focused = node.path;
    select();
    itemOf(focused)?.focus();
  }

  /** @param {MouseEvent} event */
  function onClick(event) {
    const node = nodeOf(event);
    if (!node) return;
    focus(node);
    if (/** @type {Element} */ (event.target).matches(".twisty") && hasSublayers(node)) toggleFold(node);
    else choose(node);
  }

  /** @param {KeyboardEvent} event */
  function onKey(event) {
    const node = nodeOf(event);
    const i = nodes.indexOf(node);
    const [branch, closed] = [hasSublayers(node), state.collapsed.includes(node.path)];
    /** @type {Record<string, () => unknown>} */
    const keys = {
      ArrowDown: () => focus(nodes[i + 1]),
      ArrowUp: () => focus(nodes[i - 1]),
      Home: () => focus(nodes[0]),
      End: () => focus(nodes.at(-1)),
      ArrowRight: () => branch && (closed ? toggleFold(node) : focus(nodes[i + 1])),
      ArrowLeft: () =>
        branch && !closed ? toggleFold(node) : focus(nodes.find(({ path }) => path === node.parent)),
      Enter: () => choose(node),
      " ": () => choose(node),
      Escape: () => update({ scope: "" }),
    };
    if (!keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  }

  watch(["model", "filter", "collapsed", "flags"], rebuild);
  watch(["scope", "layer"], select);
  navigation.addEventListener("reveal", () => {
    element.scrollTop = (itemOf(state.layer)?.offsetTop ?? 0) - element.clientHeight / 2;
  });
  return element;
}

/** @param {ModelNode} node */
function choose(node) {
  if (node.same_as) goTo(node.same_as, null);
  else update({ scope: node.path, layer: "" });
}

function showAll() {
  update({ scope: "", layer: "" });
  window.scrollTo(0, 0);
}

/** @param {ModelNode} node */
function toggleFold({ path }) {
  const others = state.collapsed.filter((closed) => closed !== path);
  update({ collapsed: others.length < state.collapsed.length ? others : [...others, path] });
}

/** Folds the outermost level that has more than one node, or unfolds everything. */
function foldAll() {
  let level = state.model.root.children;
  while (level.length === 1) level = level[0].children;
  update({ collapsed: state.collapsed.length ? [] : level.filter(hasSublayers).map((node) => node.path) });
}

/** @param {ModelNode} node */
function paramsText(node) {
  const params =
    node.params ?? node.children.reduce((sum, child) => sum + (child.same_as ? 0 : (child.params ?? 0)), 0);
  return params ? compact(params) : "";
}

/** The worst mark on a node, or on what it hides. @param {ModelNode} node @param {boolean} closed */
function flagOf(node, closed) {
  const flags = [...state.flags].flatMap(([path, flag]) =>
    path === node.path || (closed && isWithin(path, node.path)) ? [flag] : [],
  );
  return flags.find((flag) => flag.severity === "error") ?? flags[0];
}

/** @param {ModelNode} node @param {boolean} closed */
function item(node, closed) {
  const flag = flagOf(node, closed);
  const branch = hasSublayers(node);
  const attributes = {
    role: "treeitem",
    "aria-level": node.depth + 1,
    "aria-expanded": branch && `${!closed}`,
    "data-path": node.path,
    title: [node.path, node.type, flag?.text].filter(Boolean).join("\n"),
    style: `--depth:${node.depth}`,
  };
  return h(
    "div",
    attributes,
    h("span", { class: "twisty" }),
    h("span", { class: "name" }, node.name),
    flag &&
      h("span", { class: "flag", "data-severity": flag.severity, role: "img", "aria-label": flag.text }),
    node.trainable === false && !!node.params && h("span", { class: "tag" }, "frozen"),
    h("span", { class: "type" }, node.same_as ? `→ ${node.same_as}` : node.type),
    h("span", { class: "params" }, paramsText(node)),
  );
}

// A section for each layer: a row for each weight, a column for each kind.

import { goTo, navigation } from "../actions.js";
import { paintBands } from "../charts/bands.js";
import { chart } from "../charts/chart.js";
import { paintPicture } from "../charts/picture.js";
import { paintHistogram, paintRidges } from "../charts/shapes.js";
import { choice, fill, h, panel } from "../dom.js";
import { counted, shapeText } from "../model/format.js";
import { filtered, isWithin, splitFor, WEIGHTS } from "../model/layers.js";
import { labelOf, state, watch } from "../state.js";
import { absentAt, absentKind, statedReason } from "./reasons.js";

/** @typedef {import("../model/layers.js").ModelNode} ModelNode */
/** @typedef {{node: ModelNode, kind: string} | undefined} Cell */

const CHART_HEIGHT = 104;
// As styles/views.css lays them out. A section has its full height before it is filled, so scrolling is steady.
const ROW_HEIGHT = CHART_HEIGHT + 24;
const HEADING_HEIGHT = 34;
// A layer with only an output has its chart beside its heading.
const SLIM_CHART_HEIGHT = 72;
const SLIM_HEIGHT = SLIM_CHART_HEIGHT + 28;

const PAINTERS = new Map([
  ["ridges", paintRidges],
  ["histogram", paintHistogram],
]);
const GUIDES = new Map([
  ["bands", "Median, 25–75%, 5–95% and 1–99%; thin lines are the extremes"],
  ["ridges", "Steps run down; ticks mark the tails"],
  ["histogram", "At the cursor, with the first snapshot in grey; ticks mark the tails"],
]);
const LOG_GUIDE = "Zeros left out; grey lines are float16’s limits, dashed where subnormals begin";

export function sectionsView() {
  const guide = h("span", { class: "guide muted" });
  const reasons = h("div", { class: "muted reasons" });
  const list = h("div");
  const controls = [
    choice("draw", "Drawing", { bands: "Bands", ridges: "Ridgelines", histogram: "Histogram" }),
    choice("axis", "Value axis", { linear: "Linear", log: "Log magnitude" }),
    guide,
  ];
  const element = panel("Sections", controls, reasons, list);
  element.classList.add("sections");
  /** @type {Map<Element, () => Element>} The charts of each section, made only while it is near the screen. */
  let contents = new Map();
  const nearScreen = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        const [made, make] = [target.children[1], contents.get(target)];
        if (isIntersecting && make && !made) target.append(make());
        else if (!isIntersecting && !target.contains(document.activeElement)) made?.remove();
      }
    },
    { root: document, rootMargin: "500px" },
  );
  const sections = () => /** @type {HTMLElement[]} */ ([...contents.keys()]);
  const markCurrent = () => {
    for (const section of sections())
      section.classList.toggle("current", !!state.layer && section.dataset.layer === state.layer);
  };
  const reveal = () =>
    sections()
      .find((section) => isWithin(section.dataset.layer ?? "", state.layer))
      ?.scrollIntoView();
  let revealed = false;

  watch(["draw", "axis", "loaded"], () => {
    const overlaid = state.loaded.length > 1 && state.draw !== "ridges";
    const several =
      state.draw === "bands" ? "Median, 25–75% and 5–95%; thin lines are the extremes" : "At the cursor";
    const guides = [state.axis === "log" && LOG_GUIDE, overlaid ? several : GUIDES.get(state.draw)];
    guide.textContent = guide.title = guides.filter(Boolean).join(". ");
    const lacking = [...state.model.kinds.keys()].filter((kind) => !state.model.root.kinds.has(kind));
    const unexplained = lacking.filter((kind) => !statedReason(kind, ""));
    const texts = lacking.filter((kind) => !unexplained.includes(kind)).map(absentKind);
    if (unexplained.length) texts.push(`Not in this log: ${unexplained.join(", ")}.`);
    fill(reasons, ...texts.map((text) => h("p", {}, text)));
  });
  watch(["model", "scope", "filter", "split"], () => {
    const { model } = state;
    const kinds = [...model.kinds.keys()].filter((kind) => model.root.kinds.has(kind));
    if (model.nodes.some((node) => picturesOf(node).length))
      kinds.splice(kinds.indexOf(WEIGHTS) + 1, 0, "image");
    const { matching } = filtered(model, state.filter);
    const scope = model.find(state.scope)?.path ?? "";
    const columns = kinds.length === 1 ? 3 : kinds.length;
    element.hidden = !kinds.length;
    list.style.setProperty("--columns", `${columns}`);
    nearScreen.disconnect();
    contents = new Map();
    for (const layer of [model.root, ...model.nodes]) {
      const cells =
        layer.role === "layer" && isWithin(layer.path, scope) ? cellsOf(layer, kinds, matching) : [];
      if (!cells.length) continue;
      const slim = cells.length === columns && kinds.length > 1 && !cells[0];
      const height = slim ? SLIM_HEIGHT : HEADING_HEIGHT + Math.ceil(cells.length / columns) * ROW_HEIGHT;
      const attributes = { "data-layer": layer.path, class: slim && "slim", style: `min-height:${height}px` };
      const section = h("section", attributes, heading(layer));
      const made = (/** @type {Cell} */ content) => cell(content, slim ? SLIM_CHART_HEIGHT : CHART_HEIGHT);
      contents.set(section, () => h("div", { class: "cells" }, ...cells.map(made)));
      nearScreen.observe(section);
    }
    fill(
      list,
      ...contents.keys(),
      !contents.size &&
        h(
          "p",
          { class: "muted" },
          "Nothing was recorded for the layers within the selection and the filter.",
        ),
    );
    markCurrent();
    // A link that names a layer opens at it.
    if (!revealed && contents.size && state.layer) requestAnimationFrame(reveal);
    revealed ||= contents.size > 0;
  });
  watch(["layer"], markCurrent);
  navigation.addEventListener("reveal", reveal);
  return element;
}

/** @param {ModelNode} node @param {string} kind */
function sourcesOf(node, kind) {
  return [...node.inRun].flatMap(([run, { path, series = [] }]) => {
    const split = splitFor(state.model, run, [kind], state.split);
    return series.some((key) => key[0] === kind && key[1] === split) ? [{ run, path, kind, split }] : [];
  });
}

/** @param {ModelNode} node */
function picturesOf(node) {
  return sourcesOf(node, WEIGHTS).filter(({ run }) => node.inRun.get(run)?.pictured);
}

/** Of several runs, the first that has one. @param {ModelNode} node */
function pictureCell(node) {
  const [source] = picturesOf(node);
  if (!source) return h("div");
  return chart({
    kind: "image",
    title: `${node.path} image`,
    caption: () => [
      h("b", {}, node.name),
      state.loaded.length > 1 ? `image, ${labelOf(source.run)}` : "image",
    ],
    height: CHART_HEIGHT,
    watch: ["step"],
    paint: (plot) => paintPicture(plot, source),
  });
}

/** Row by row. A layer's outputs go down their own columns, beside its weights.
 * @param {ModelNode} layer @param {string[]} kinds @param {Set<string>} matching @returns {Cell[]} */
function cellsOf(layer, kinds, matching) {
  const own = [layer, ...layer.children.filter((child) => child.role !== "layer")].filter((node) =>
    matching.has(node.path),
  );
  const has = (/** @type {ModelNode} */ node, /** @type {string} */ kind) => sourcesOf(node, kind).length > 0;
  const ofOutputs = kinds.filter((kind) => state.model.kinds.get(kind)?.of_weights === false);
  const outputs = own.filter((node) => ofOutputs.some((kind) => has(node, kind)));
  const weights = own.filter(
    (node) =>
      (node.same_as && node !== layer) || kinds.some((kind) => !ofOutputs.includes(kind) && has(node, kind)),
  );
  if (
    !outputs.length &&
    weights.length &&
    layer.path &&
    ofOutputs.some((kind) => statedReason(kind, layer.path))
  )
    outputs.push(layer);
  return Array.from({ length: Math.max(weights.length, outputs.length) }).flatMap((_, row) =>
    kinds.map((kind) => {
      const node = (ofOutputs.includes(kind) ? outputs : weights)[row];
      return node && { node, kind };
    }),
  );
}

/** @param {ModelNode} layer */
function heading(layer) {
  const details = [
    layer.type,
    !["linear", layer.type?.toLowerCase()].includes(layer.activation) && layer.activation,
    !!layer.params && counted(layer.params, "param"),
    layer.shape && shapeText(layer.shape),
    layer.trainable === false && !!layer.params && "frozen",
  ];
  const parents = layer.parent && h("span", { class: "muted" }, `${layer.parent.replaceAll("/", " / ")} / `);
  const title = h("h3", { title: layer.path }, parents, layer.name || "Top level");
  return h(
    "div",
    { class: "heading" },
    title,
    h("span", { class: "muted" }, details.filter(Boolean).join(" · ")),
  );
}

/** @param {Cell} content @param {number} height */
function cell(content, height) {
  if (!content) return h("div");
  const { node, kind } = content;
  if (kind === "image") return pictureCell(node);
  const sources = sourcesOf(node, kind);
  if (!sources.length && node.same_as) {
    const link = h("button", { class: "link", click: () => goTo(node.same_as ?? null, null) }, node.same_as);
    return kind === WEIGHTS
      ? h("p", { class: "absent" }, h("span", {}, `${node.name} is tied to `, link))
      : h("div");
  }
  if (!sources.length) return h("p", { class: "absent" }, absentAt(node, kind));
  const split = sources[0].split === "train" ? "" : `, ${sources[0].split}`;
  const shape = kind === WEIGHTS && node.shape?.length ? ` ${node.shape.join("×")}` : "";
  return chart({
    kind,
    title: `${node.path} ${kind}${split}`,
    caption: () => [h("b", {}, node.role === "layer" ? "output" : node.name), `${kind}${split}${shape}`],
    height,
    watch: ["draw", "axis", "step"],
    paint: (plot) => (PAINTERS.get(state.draw) ?? paintBands)(plot, sources),
  });
}

// Elements and controls. Strings always become text nodes, so a name can never be markup.

import { state, update, watch } from "./state.js";

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * An element. A function among the `attributes` listens to the event of that name, and a list holds classes.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | unknown[] | undefined | ((event: any) => unknown)>} [attributes]
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (Array.isArray(value)) element.setAttribute(name, value.filter(Boolean).join(" "));
    else if (value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : `${value}`);
  }
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
}

/** @type {WeakMap<Element, string>} */
const filledFor = new WeakMap();

/** Fills an element only if `key` is new, so that a live run takes no focus or selection and closes no list.
 * @param {Element} element @param {unknown} key @param {() => Child[]} [children] by default the key itself */
export function refill(element, key, children = () => [`${key}`]) {
  const text = JSON.stringify(key);
  if (filledFor.get(element) !== text) fill(element, ...children());
  filledFor.set(element, text);
}

/** @param {Child[]} children */
export const muted = (...children) => h("span", { class: "muted" }, ...children);

/** A button that looks like a link. @param {string} text @param {() => unknown} click @param {string} [title] */
export const link = (text, click, title) => h("button", { class: "link", click, title }, text);

/** The sign of a finding. @param {string} severity */
export const flag = (severity, label = severity) =>
  h("span", { class: "flag", "data-severity": severity, role: "img", "aria-label": label });

/** A titled part of the page. @param {string} title @param {Child[]} controls @param {Child[]} content */
export function panel(title, controls, ...content) {
  const header = h("div", { class: "panel-header" }, h("h2", {}, title), ...controls);
  return h("section", { class: "panel", "aria-label": title }, header, ...content);
}

/**
 * Buttons of which one is pressed, bound to a key of the state.
 * @param {import("./state.js").Key} key @param {string} label @param {Record<string, string>} options
 */
export function choice(key, label, options) {
  const buttons = Object.entries(options).map(([value, text]) =>
    h("button", { value, click: () => update({ [key]: value }) }, text),
  );
  watch([key], () => {
    for (const button of buttons) button.setAttribute("aria-pressed", `${button.value === state[key]}`);
  });
  return h("div", { class: "choice", role: "group", "aria-label": label }, ...buttons);
}

/** A button that switches a boolean of the state.
 * @param {import("./state.js").Key} key @param {string} text @param {string} [title] */
export function toggle(key, text, title) {
  const button = h("button", { title, click: () => update({ [key]: !state[key] }) }, text);
  watch([key], () => button.setAttribute("aria-pressed", `${state[key]}`));
  return button;
}

/** A drop-down list. @param {string} label @param {(value: string) => void} choose */
export function menu(label, choose) {
  const element = h("select", { "aria-label": label, change: ({ target }) => choose(target.value) });
  /** @template Value @param {Value[]} values @param {Value} chosen @param {(value: Value) => string} textOf */
  const offer = (values, chosen, textOf = String) => {
    const options = values.map((value) => [textOf(value), `${value}`]);
    refill(element, options, () => options.map(([text, value]) => h("option", { value }, text)));
    element.value = `${chosen}`;
  };
  return Object.assign(element, { offer });
}

/** @param {string} label @param {string} placeholder @param {(text: string) => void} react */
export function searchInput(label, placeholder, react) {
  const input = (/** @type {{target: HTMLInputElement}} */ { target }) => react(target.value);
  return h("input", { type: "search", placeholder, "aria-label": label, spellcheck: "false", input });
}

/** A search box bound to a key of the state.
 * @param {"filter" | "search"} key @param {string} label @param {string} placeholder */
export function searchBox(key, label, placeholder) {
  const box = searchInput(label, placeholder, (text) => update({ [key]: text }));
  box.className = key;
  watch([key], () => {
    if (box.value !== state[key]) box.value = state[key];
  });
  return box;
}

/** Adds an item to a list of the state, or takes it out. @param {"pinned" | "groups"} key @param {string} item */
export function toggleItem(key, item) {
  const others = state[key].filter((each) => each !== item);
  update({ [key]: others.length < state[key].length ? others : [...others, item] });
}

/** @param {Child[]} header @param {Child[][]} rows each headed by its first cell */
export function table(header, rows) {
  const row = (/** @type {Child[]} */ [first, ...rest]) =>
    h("tr", {}, h("th", { scope: "row" }, first), ...rest.map((cell) => h("td", {}, cell)));
  const head = h("tr", {}, ...header.map((cell) => h("th", { scope: "col" }, cell)));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, ...rows.map(row)));
}

/** @param {string} color any CSS colour */
export function swatch(color) {
  return h("span", { class: "swatch", style: `background:${color}` });
}

/** A legend's entry for a line. @param {string} text @param {number[]} dash as on a canvas @param {string} stroke */
export function lineKey(text, dash, stroke = "currentColor") {
  let end = 0;
  const stripes = (dash.length ? dash : [1]).map((length, i) => {
    end += length;
    return `${i % 2 ? "transparent" : "currentColor"} ${end - length}px ${end}px`;
  });
  const style = `color:${stroke};background:repeating-linear-gradient(90deg,${stripes})`;
  return h("span", { class: "key" }, h("i", { style }), text);
}

/** Opens a modal dialog, which is gone once closed. @param {string} title @param {Child[]} content */
export function openDialog(title, ...content) {
  const close = h("button", { click: () => dialog.close() }, "Close");
  const header = h("div", { class: "panel-header" }, h("h2", {}, title), close);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title }, h("div", { class: "dialog-body" }, header, ...content));
  dialog.addEventListener("close", () => dialog.remove());
  dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

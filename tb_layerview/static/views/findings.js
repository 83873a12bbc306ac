// What went wrong in the selected runs, worst first. A click goes to the layer and the step.

import { goTo } from "../actions.js";
import { afterOverview, ask, OfflineError } from "../api.js";
import { fill, h } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { labelOf, state, update, watch } from "../state.js";
import { runSwatch } from "./picker.js";

/**
 * @typedef {object} Finding
 * @property {string} rule
 * @property {string} severity
 * @property {string | null} path
 * @property {number} step
 * @property {string} message
 * @property {Finding[]} echoes the further findings that it explains
 * @typedef {Finding & {run: string}} Entry
 */

const SHOWN = 3;
/** The rules read a whole run, so a growing one waits this many times as long as they took. */
const REST = 10;

export function findingsView() {
  const list = h("ul");
  const more = h("button", { class: "link", click: () => expand() });
  const problems = h("p", { class: "muted" });
  const element = h("section", { class: "findings", "aria-label": "Findings" }, list, more, problems);
  /** @type {Map<string, {revision: string, findings: Finding[], error?: string}>} */
  const answers = new Map();
  /** @type {Set<string>} */
  const busy = new Set();
  /** @type {Map<string, HTMLElement>} Rows are kept, so that a live run takes no focus or selection. */
  let rows = new Map();
  let expanded = false;

  function expand() {
    expanded = !expanded;
    draw();
  }

  function refresh() {
    for (const name of answers.keys()) if (!state.runs.includes(name)) answers.delete(name);
    for (const { name, revision } of state.loaded) {
      if (!state.offline && !busy.has(name) && answers.get(name)?.revision !== revision) read(name, revision);
    }
    draw();
  }

  /** @param {string} run @param {string} revision */
  async function read(run, revision) {
    busy.add(run);
    await afterOverview();
    const began = performance.now();
    try {
      answers.set(run, { revision, findings: (await ask("findings", { run }))?.meta.findings });
    } catch (error) {
      const { message } = /** @type {Error} */ (error);
      if (!(error instanceof OfflineError)) answers.set(run, { revision, findings: [], error: message });
    }
    draw();
    await new Promise((done) => setTimeout(done, Math.min(REST * (performance.now() - began), 30_000)));
    busy.delete(run);
    refresh();
  }

  function draw() {
    const names = state.loaded.map((run) => run.name);
    const entries = names
      .flatMap((run) => answers.get(run)?.findings.map((finding) => ({ ...finding, run })) ?? [])
      .sort((a, b) => Number(b.severity === "error") - Number(a.severity === "error"));
    const shown = expanded ? entries : entries.slice(0, SHOWN);
    const before = rows;
    rows = new Map(
      shown.map((entry) => {
        const key = JSON.stringify([entry.run, entry.rule, entry.path, entry.step]);
        return [key, describe(before.get(key) ?? row(entry), entry, names.length > 1)];
      }),
    );
    if ([...rows.keys()].join() !== [...before.keys()].join()) fill(list, ...rows.values());
    more.hidden = entries.length <= SHOWN;
    more.textContent = expanded ? "Show fewer" : `Show ${counted(entries.length - SHOWN, "more finding")}`;
    problems.textContent = names
      .flatMap((run) =>
        answers.get(run)?.error ? [`No findings for ${labelOf(run)}: ${answers.get(run)?.error}`] : [],
      )
      .join(" ");
    element.hidden = !entries.length && !problems.textContent;
    element.setAttribute("aria-busy", `${!names.length || !names.every((run) => answers.has(run))}`);
    markTree(entries);
  }

  watch(["loaded", "offline", "colors"], refresh);
  return element;
}

/** @param {Entry} entry */
function row({ run, rule, path, step }) {
  /** @param {MouseEvent} event */
  const click = (event) => {
    const target = /** @type {Element} */ (event.target);
    const copying = !target.closest("button") && getSelection()?.isCollapsed === false;
    if (!target.closest("details") && !copying) goTo(path, step, run);
  };
  return h(
    "li",
    { "data-finding": rule, click },
    h("span", { class: "flag", role: "img" }),
    h("p", {}, h("span", { class: "run" }), h("b", {}, rule), h("span", { class: "words" })),
    h("button", { "aria-label": `Show ${place({ path, step })}` }, "Show"),
    h("details", {}, h("summary"), h("ul")),
  );
}

/** Fills in what may change as a run grows. @param {HTMLElement} item @param {Entry} entry @param {boolean} named */
function describe(item, { run, severity, message, echoes }, named) {
  const part = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (item.querySelector(selector));
  item.dataset.severity = part(".flag").dataset.severity = severity;
  part(".flag").setAttribute("aria-label", severity);
  fill(part(".run"), named && runSwatch(run), named && labelOf(run));
  if (part(".words").textContent !== message) part(".words").textContent = message;
  part("details").hidden = !echoes.length;
  part("summary").textContent = `Explains ${counted(echoes.length, "further finding")}`;
  const texts = echoes.map((echo) => `${echo.rule}: ${place(echo)}`);
  if (part("ul").textContent !== texts.join("")) {
    const links = echoes.map(({ path, step, message }, i) =>
      h(
        "li",
        {},
        h("button", { class: "link", title: message, click: () => goTo(path, step, run) }, texts[i]),
      ),
    );
    fill(part("ul"), ...links);
  }
  return item;
}

/** @param {{path: string | null, step: number}} finding */
const place = ({ path, step }) => `${path === null ? "" : `${path}, `}step ${whole(step)}`;

/** Only causes are marked: a mark on every starved layer would hide the one to look at.
 * @param {Entry[]} entries worst first */
function markTree(entries) {
  /** @type {typeof state.flags} */
  const flags = new Map();
  for (const { run, rule, severity, path, step } of entries) {
    const node = path === null ? undefined : state.model.find(path, run);
    if (node && !flags.has(node.path))
      flags.set(node.path, { severity, text: `${rule}, step ${whole(step)}` });
  }
  if (JSON.stringify([...flags]) !== JSON.stringify([...state.flags])) update({ flags });
}

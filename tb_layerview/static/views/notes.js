// What a run says about itself: notes, the cost of its snapshots, and its settings.

import { goTo } from "../actions.js";
import { h, openDialog, table } from "../dom.js";
import { number, percent, whole } from "../model/format.js";
import { labelOf, state, watch } from "../state.js";
import { runSwatch } from "./picker.js";

/** @typedef {import("../model/run.js").Run} Run */

export function notesView() {
  const button = h("button", { class: "notes", click: openNotes });
  watch(["loaded"], () => {
    const count = state.loaded.flatMap(notesOf).length;
    button.hidden = !state.loaded.length;
    button.textContent = count ? `Notes (${count})` : "Notes";
    button.classList.toggle("attention", count > 0);
  });
  return button;
}

/** @param {Run} run */
export function costText({ cost }) {
  if (!cost) return "";
  const compiling = cost.compile_seconds ? `, ${number(cost.compile_seconds, 2)} s to compile once` : "";
  return `Recording took ${percent(cost.share)} of wall time${compiling}`;
}

/** @param {unknown} value */
export const settingText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));

/** @param {Run} run @returns {import("../model/run.js").Note[]} */
function notesOf(run) {
  return [...run.notes, ...run.resumes.map((step) => ({ step, reason: "Training resumed from this step." }))];
}

function openNotes() {
  /** @param {Run} run @param {import("../model/run.js").Note} note */
  const item = (run, { reason, path, step }) => {
    const place = [path, step !== undefined && `step ${whole(step)}`].filter(Boolean).join(", ");
    const click = () => {
      dialog.close();
      goTo(path ?? null, step ?? null, run.name);
    };
    return h("li", {}, reason, " ", place && h("button", { class: "link", click }, place));
  };
  const parts = state.loaded.flatMap((run) => {
    const notes = notesOf(run).map((note) => item(run, note));
    const settings = Object.entries(run.layout.config).map(([name, value]) => [name, settingText(value)]);
    return [
      h("h3", {}, runSwatch(run.name), labelOf(run.name)),
      notes.length ? h("ul", {}, ...notes) : h("p", { class: "muted" }, "This run has no notes."),
      run.cost && h("p", {}, `${costText(run)}.`),
      settings.length > 0 && table(["Setting", "Value"], settings),
    ];
  });
  const dialog = openDialog("Notes", ...parts);
  dialog.classList.add("narrow");
}

// What a run says about itself: notes, the cost of its snapshots, and its settings.

import { goTo } from "../actions.js";
import { h, link, openDialog, refill, table } from "../dom.js";
import { number, percent, whole } from "../model/format.js";
import { settingText } from "../model/results.js";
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

export function costView() {
  const element = h("span", { class: "cost muted" });
  watch(["loaded"], () => {
    const [run, ...others] = state.loaded;
    element.title = run && !others.length ? costText(run) : "";
    refill(element, element.title);
  });
  return element;
}

/** A share is shown only if all of it was measured. @param {Run} run */
function costText({ cost, layout }) {
  const measured = !layout.scalars.some(({ name }) => name === "overhead_estimated");
  const parts = [
    typeof cost?.share === "number" && measured && `${percent(cost.share)} of wall time`,
    cost?.compile_seconds && `${number(cost.compile_seconds, 2)} s to compile once`,
  ].filter(Boolean);
  return parts.length ? `Recording took ${parts.join(", ")}` : "";
}

/** @param {Run} run @returns {import("../model/run.js").Note[]} */
function notesOf(run) {
  const reason = run.layout.sampler ? "Sampling resumed from this draw." : "Training resumed from this step.";
  return [...run.notes, ...run.resumes.map((step) => ({ step, reason }))];
}

function openNotes() {
  /** @param {Run} run @param {import("../model/run.js").Note} note */
  const item = (run, { reason, path, step }) => {
    const place = [path, step !== undefined && `step ${whole(step)}`].filter(Boolean).join(", ");
    return h("li", {}, reason, " ", place && link(place, () => goTo(path ?? null, step ?? null, run.name)));
  };
  const parts = state.loaded.flatMap((run) => {
    const notes = notesOf(run).map((note) => item(run, note));
    const settings = Object.entries(run.layout.config).map(([name, value]) => [name, settingText(value)]);
    return [
      h("h3", {}, runSwatch(run.name), labelOf(run.name)),
      notes.length ? h("ul", {}, ...notes) : h("p", { class: "muted" }, "This run has no notes."),
      h("p", {}, costText(run)),
      settings.length > 0 && table(["Setting", "Value"], settings),
    ];
  });
  openDialog("Notes", ...parts).classList.add("narrow");
}

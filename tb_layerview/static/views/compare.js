// Several runs: the settings that differ, and where each metric ended.

import { ask } from "../api.js";
import { fill, h, panel, table } from "../dom.js";
import { number, whole } from "../model/format.js";
import { isResult, metricNames } from "../model/metrics.js";
import { labelOf, state, watch } from "../state.js";
import { settingText } from "./notes.js";
import { runSwatch } from "./picker.js";

const MAX_METRICS = 6;

export function compareView() {
  const matching = h("span", { class: "muted" });
  const body = h("div", {
    class: "scroller",
    tabindex: 0,
    role: "group",
    "aria-label": "Settings and final metrics",
  });
  const element = panel("Compare", [matching], body);
  /** @type {Map<string, import("../api.js").Frame | undefined>} */
  let finals = new Map();

  watch(["loaded", "colors"], async () => {
    const runs = state.loaded;
    element.hidden = runs.length < 2;
    if (element.hidden) return;
    const { byPosition } = state.model;
    matching.textContent = byPosition.length
      ? `The layers of ${byPosition.map(labelOf).join(", ")} are matched by position: only their automatic numbering differs.`
      : "";
    // A run that cannot be read is reported by the status view; here its cells stay empty.
    const answers = await Promise.allSettled(
      runs.map(({ name }) => ask("finals", { run: name }, finals.get(name))),
    );
    if (runs !== state.loaded) return;
    finals = new Map(
      answers.map((answer, i) => [runs[i].name, answer.status === "fulfilled" ? answer.value : undefined]),
    );
    fill(
      body,
      comparison(
        runs,
        runs.map(({ name }) => finals.get(name)?.meta.finals ?? []),
      ),
    );
  });
  return element;
}

/** @param {import("../model/run.js").Run[]} runs @param {{name: string, split: string, view: string, value: number | null}[][]} finals */
function comparison(runs, finals) {
  const setting = (/** @type {string} */ name) => runs.map((run) => settingText(run.layout.config[name]));
  const settings = [...new Set(runs.flatMap((run) => Object.keys(run.layout.config)))].filter(
    (name) => new Set(setting(name)).size > 1,
  );
  const metrics = metricNames(runs)
    .filter((name) => isResult(runs, name))
    .slice(0, MAX_METRICS)
    .flatMap((name) =>
      [...new Set(finals.flat().flatMap((final) => (final.name === name ? [final.split] : [])))].map(
        (split) => ({ name, split }),
      ),
    );
  const rows = runs.map((run, i) => [
    h("span", {}, runSwatch(run.name), labelOf(run.name)),
    ...settings.map((name) => setting(name)[i]),
    whole(run.last),
    ...metrics.map(({ name, split }) => {
      const final = finals[i].find((each) => each.name === name && each.split === split);
      if (!final) return "–";
      return (
        (final.value === null ? "NaN or Inf" : number(final.value, 4)) +
        (final.view === "epoch" ? "" : ` (${final.view})`)
      );
    }),
  ]);
  const headings = metrics.map(({ name, split }) =>
    split === "train" ? `final ${name}` : `final ${split} ${name}`,
  );
  return table(["Run", ...settings, "steps", ...headings], rows);
}

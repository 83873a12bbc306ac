// The whole model on one screen: one statistic, layers down and steps across.

import { chart } from "../charts/chart.js";
import { heatSpec, NAMES_WIDTH, profileSpec } from "../charts/overview.js";
import { choice, fill, h, menu, panel } from "../dom.js";
import { kindsOf, overviewRows, STATISTICS, statisticFor } from "../model/statistics.js";
import { labelOf, state, update, watch } from "../state.js";
import { costText } from "./notes.js";
import { absentKind } from "./reasons.js";

export function overviewView() {
  const statistic = menu("statistic", "Statistic");
  const against = menu("against", "Run to set against the first");
  const split = menu("split", "Split");
  const mode = choice("compare", "Comparison", { side: "Side by side", ratio: "Ratio" });
  const scope = h("button", { title: "Show the whole model", click: () => update({ scope: "" }) });
  const cost = h("span", { class: "end muted" });
  const body = h("div", { class: "overview", style: `--names:${NAMES_WIDTH}px` });
  const element = panel(
    "Overview",
    [statistic.element, split.element, mode, against.element, scope, cost],
    body,
  );

  watch(["loaded"], () => {
    cost.textContent = state.loaded.length === 1 ? costText(state.loaded[0]) : "";
  });
  watch(["model", "statistic", "scope", "filter", "collapsed", "compare", "against", "split"], () => {
    const { model } = state;
    element.hidden = !model.root.kinds.size;
    if (element.hidden) return fill(body);
    const [first, ...others] = state.loaded.map((run) => run.name);
    const second = others.includes(state.against) ? state.against : others[0];
    const name = statisticFor(model, state.statistic);
    const splits = [
      ...new Set(
        [first, ...others].flatMap((run) => [...model.root.kinds].flatMap((kind) => model.splits(run, kind))),
      ),
    ];
    statistic.offer(
      Object.entries(STATISTICS).map(([key, { label }]) => [key, label]),
      name,
    );
    split.offer(
      splits.map((each) => [each, each]),
      splits.includes(state.split) ? state.split : splits[0],
    );
    against.offer(
      others.map((run) => [run, `against ${labelOf(run)}`]),
      second,
    );
    split.element.hidden = splits.length < 2;
    mode.hidden = !others.length;
    against.element.hidden = others.length < 2;
    Object.assign(scope, { hidden: !state.scope, textContent: `${state.scope} ×` });

    const rows = overviewRows(model, name, state);
    const ratio = others.length > 0 && state.compare === "ratio";
    const subject = {
      statistic: name,
      rows,
      ratio,
      runs: others.length ? [first, second] : [first],
      absent: absent(name, rows.length),
    };
    const maps = (ratio ? [first] : subject.runs).map((_, i) => chart(heatSpec(subject, i)));
    const profile = { ...subject, runs: ratio ? subject.runs : [first, ...others] };
    fill(body, ...maps, chart(profileSpec(profile)));
  });
  // Far down the page, a new selection would show the middle of something else.
  watch(["scope", "filter"], () => {
    if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
  });
  return element;
}

/** @param {string} statistic @param {number} rows */
function absent(statistic, rows) {
  const { label, ofUnits } = STATISTICS[statistic];
  const kinds = kindsOf(state.model, statistic);
  if (!kinds.some((kind) => state.model.root.kinds.has(kind))) return absentKind(kinds[0]);
  if (!rows && ofUnits) return "No layer here has an activation function that can die or saturate.";
  if (!rows) return `No layer with ${kinds[0]} is within the selection and the filter.`;
  return `${label} was not recorded for these layers and steps.`;
}

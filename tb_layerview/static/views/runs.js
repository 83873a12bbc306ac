// The table of runs: the selected ones where there are several, or all on request.

import { colorSlot, MAX_RUNS, showOnly, toggleRun } from "../actions.js";
import { fill, h, panel, swatch } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { isFound } from "../model/metrics.js";
import { distinct } from "../model/names.js";
import { resultColumns, resultNames, STEPS_COLUMN, settingColumns, sorted } from "../model/results.js";
import { labelOf, state, update, watch } from "../state.js";
import { Summaries } from "../summaries.js";

/**
 * @typedef {Omit<import("../model/results.js").Column, "cell"> &
 *   {cell: (run: string) => import("../model/results.js").Cell}} Column
 */

const METRICS_AT_FIRST = 12;
const SETTINGS_AT_FIRST = 5;
/** In the value that a run's findings sort by, an error outweighs all warnings. */
const ERROR_WEIGHT = 1000;

export function runsView() {
  const search = h("input", {
    type: "search",
    placeholder: "Find a run",
    "aria-label": "Find a run in the table",
    input: draw,
  });
  const all = h("button", { class: "link", click: () => update({ table: !state.table }) });
  const more = h("button", { class: "link", click: showMore });
  const further = h("button", { class: "link", click: showSettings });
  const status = h("span", { class: "muted" });
  const body = h("div", {
    class: "results",
    tabindex: 0,
    role: "group",
    "aria-label": "Settings and results",
  });
  const element = panel("Runs", [search, all, further, more, status], body);
  const summaries = new Summaries(draw);
  let [metrics, settings, drawn] = [METRICS_AT_FIRST, SETTINGS_AT_FIRST, ""];
  const listed = () => (state.table ? (state.names ?? []) : state.loaded.map((run) => run.name));

  function showMore() {
    metrics += 4 * METRICS_AT_FIRST;
    draw();
  }

  function showSettings() {
    settings = Infinity;
    draw();
  }

  function draw() {
    element.hidden = !state.table && state.loaded.length < 2;
    if (element.hidden) return;
    const runs = listed();
    const known = runs.flatMap((run) => summaries.of(run)?.summary ?? []);
    const names = resultNames(known).filter((name) => isFound(name, state.search));
    const shown = names.filter((name, i) => i < metrics || state.pinned.includes(name));
    const { byPosition } = state.model;
    const read = runs.filter((run) => summaries.of(run)).length;
    status.textContent = [
      read < runs.length ? `Read ${whole(read)} of ${whole(runs.length)}.` : "",
      byPosition.length
        ? `The layers of ${byPosition.map(labelOf).join(", ")} are matched by position: only their automatic numbering differs.`
        : "",
    ].join(" ");
    body.setAttribute("aria-busy", `${read < runs.length}`);
    search.hidden = !state.table;
    all.hidden = !state.table && state.names?.length === runs.length;
    all.textContent = state.table ? "Only the selected" : `All ${counted(state.names?.length ?? 0, "run")}`;
    Object.assign(more, {
      hidden: shown.length === names.length,
      textContent: counted(names.length - shown.length, "more metric"),
    });

    const differing = settingColumns(known);
    further.hidden = differing.length <= settings;
    further.textContent = further.hidden ? "" : counted(differing.length - settings, "more setting");
    const ofSummaries = [
      ...differing.slice(0, settings),
      STEPS_COLUMN,
      ...shown.flatMap((name) => resultColumns(known, name)),
    ];
    /** @type {Column[]} */
    const columns = [
      {
        key: "run",
        heading: "Run",
        detail: "",
        cell: (run) => ({ text: labelOf(run), value: labelOf(run) }),
      },
      {
        key: "findings",
        heading: "findings",
        detail: "",
        descending: true,
        cell: (run) => findingsCell(summaries.of(run)),
      },
      ...ofSummaries.map((column) => ({
        ...column,
        cell(/** @type {string} */ run) {
          const summary = summaries.of(run)?.summary;
          return summary ? column.cell(summary) : { text: "", value: undefined };
        },
      })),
    ];
    const found = runs.filter((run) => !state.table || isFound(labelOf(run), search.value));
    const by = columns.find(({ key }) => key === state.sort.replace(/^-/, ""));
    const ordered = by ? sorted(found, (run) => by.cell(run).value, state.sort.startsWith("-")) : found;
    const texts = ordered.map((run) => columns.map((column) => column.cell(run).text));
    const key = JSON.stringify([
      texts,
      columns.map((column) => column.key),
      state.sort,
      state.runs,
      state.colors,
    ]);
    if (key === drawn) return;
    drawn = key;
    const focused = body.contains(document.activeElement)
      ? document.activeElement?.getAttribute("data-key")
      : null;
    fill(body, tableOf(ordered, columns));
    for (const each of body.querySelectorAll("input, button"))
      if (focused && each instanceof HTMLElement && each.dataset.key === focused)
        each.focus({ preventScroll: true });
  }

  watch(["loaded", "names", "labels", "runs", "colors", "table", "sort", "search", "pinned"], (changed) => {
    draw();
    summaries.follow(element.hidden ? [] : listed());
    if (changed.has("table") && state.table) window.scrollTo(0, 0);
  });
  return element;
}

/** @param {ReturnType<Summaries["of"]>} entry */
function findingsCell(entry) {
  const { findings, error } = entry ?? {};
  if (!findings) return { text: error ? "unreadable" : "", value: undefined, title: error };
  const errors = findings.filter(({ severity }) => severity === "error").length;
  const others = findings.length > 1 ? ` +${findings.length - 1}` : "";
  return {
    text: findings.length ? findings[0].rule + others : "none",
    value: ERROR_WEIGHT * errors + findings.length,
    title: findings[0]?.message,
  };
}

/** @param {string[]} runs @param {Column[]} columns */
function tableOf(runs, columns) {
  const names = distinct(runs.map(labelOf), 40);
  const bests = columns.map((column) => {
    const [best] = /^(last|best):/.test(column.key)
      ? sorted(runs, (run) => column.cell(run).value, !!column.descending)
      : [];
    const differs =
      best !== undefined && runs.some((run) => column.cell(run).value !== column.cell(best).value);
    return differs ? column.cell(best).value : undefined;
  });
  const rows = runs.map((run, i) =>
    h(
      "tr",
      { "data-run": run },
      h("th", { scope: "row" }, ...runCell(run, names[i])),
      ...columns.slice(1).map((column, c) => {
        const { text, title, value } = column.cell(run);
        const classes = [
          column.numeric && "numeric",
          value !== undefined && value === bests[c + 1] && "best",
        ];
        const severity =
          column.key === "findings" && !!value && (Number(value) >= ERROR_WEIGHT ? "error" : "warning");
        const flag =
          severity &&
          h("span", { class: "flag", "data-severity": severity, role: "img", "aria-label": severity });
        return h(
          "td",
          { title: title ?? (text.length > 24 && text), class: classes.filter(Boolean).join(" ") },
          flag,
          text,
        );
      }),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, ...columns.map(heading))), h("tbody", {}, ...rows));
}

/** @param {Column} column */
function heading({ key, heading, detail, descending, numeric }) {
  const way = { [key]: "ascending", [`-${key}`]: "descending" }[state.sort];
  const click = () => update({ sort: (way ? way === "ascending" : descending) ? `-${key}` : key });
  const button = h(
    "button",
    { "data-key": key, click },
    h("span", {}, heading),
    detail && " ",
    detail && h("small", {}, detail),
  );
  return h(
    "th",
    { scope: "col", "aria-sort": typeof way === "string" && way, class: numeric && "numeric" },
    button,
  );
}

/** @param {string} run @param {string} text */
function runCell(run, text) {
  const checked = state.runs.includes(run);
  const box = h("input", {
    type: "checkbox",
    checked,
    disabled: checked ? state.runs.length === 1 : state.runs.length >= MAX_RUNS,
    "aria-label": `Overlay ${labelOf(run)}`,
    "data-key": `overlay ${run}`,
    change: () => toggleRun(run),
  });
  const dot = swatch(checked ? `var(--series-${colorSlot(run)})` : "none");
  const attributes = {
    class: "plain",
    title: labelOf(run),
    "data-key": `show ${run}`,
    click: () => showOnly(run),
  };
  return [h("span", { class: "check" }, box, h("button", attributes, dot, text))];
}

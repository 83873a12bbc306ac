// The table of runs: which columns it has, what is in them, and how they sort.

import { number, whole } from "./format.js";

/**
 * @typedef {{name: string, split: string, role: string, basis: string, first: number | string,
 *   last: number | string, min: number | string, max: number | string}} Result NaN and Inf arrive as strings
 * @typedef {{config: Record<string, unknown>, rates: Record<string, number>, last_step: number,
 *   results: Result[]}} Summary the answer of `_tab/results`
 * @typedef {{text: string, value: number | string | undefined, title?: string}} Cell
 * @typedef {{key: string, heading: string, detail?: string, descending?: boolean, numeric?: boolean,
 *   cell: (summary: Summary) => Cell}} Column `descending` is the way in which the best comes first
 */

const NONE = { text: "–", value: undefined };
const HIGHER = /acc|auc|f1|precision|recall|bleu|rouge|iou|dice|reward|score|psnr|ssim|correlation/i;
const LOWER = /loss|err|mae|mse|perplexity|ppl|nll|entropy|\b[wc]er\b|\bfid\b/i;
const NATURAL = new Intl.Collator("en", { numeric: true });

/** @param {unknown} value */
export const settingText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));

/** The settings that differ, and the rate whether it differs or not. @param {Summary[]} summaries @returns {Column[]} */
export function settingColumns(summaries) {
  const models = new Set(summaries.map(({ config }) => config.model));
  const settingsOf = (/** @type {Summary} */ { config, rates }) => {
    // The Trainer's arguments also say where a run was put, which differs for every run.
    const { model, output_dir, logging_dir, run_name, ...settings } = config;
    // Keras numbers the models that one process makes: sequential, sequential_1.
    const stem = typeof model === "string" && "backend" in config ? model.replace(/_\d+$/, "") : model;
    const automatic = models.has(stem) || ["sequential", "functional", "model"].includes(`${stem}`);
    // The setting may only name a schedule, and a plain loop has none.
    const [rate] = Object.values(rates);
    const given = settings.learning_rate;
    const schedule = typeof given === "string" && rate !== undefined ? { schedule: given } : {};
    const learning_rate = typeof given === "number" ? given : (rate ?? given);
    return new Map(
      Object.entries({ learning_rate, model: automatic ? stem : model, ...settings, ...schedule }),
    ).set("learning_rate", learning_rate);
  };
  const settings = new Map(summaries.map((summary) => [summary, settingsOf(summary)]));
  const all = [...settings.values()];
  // One that some runs only lack, as between two trainers, says less than one with several values.
  const rank = (/** @type {string} */ name) => {
    const given = all.flatMap((own) => (own.get(name) === undefined ? [] : [settingText(own.get(name))]));
    if (name === "learning_rate" && given.length) return 3;
    return new Set(given).size > 1 ? 2 : Number(given.length > 0 && given.length < all.length);
  };
  return [...new Set(all.flatMap((own) => [...own.keys()]))]
    .map((name) => ({ name, rank: rank(name) }))
    .filter(({ rank }) => rank > 0)
    .sort((a, b) => b.rank - a.rank)
    .map(({ name }) => ({
      key: `setting:${name}`,
      heading: name,
      cell(summary) {
        const value = settings.get(summary)?.get(name);
        if (value === undefined) return NONE;
        if (typeof value !== "number") return { text: settingText(value), value: settingText(value) };
        return { text: Number.isInteger(value) ? `${value}` : number(value, 6), value };
      },
    }));
}

/** @type {Column} */
export const STEPS_COLUMN = {
  key: "steps",
  heading: "steps",
  numeric: true,
  cell: ({ last_step }) => ({ text: whole(last_step), value: last_step }),
};

/** Losses first. @param {Summary[]} summaries */
export function resultNames(summaries) {
  const results = summaries.flatMap((summary) => summary.results);
  const losses = results.filter((result) => result.role === "loss");
  return [...new Set([...losses, ...results].map((result) => result.name))];
}

/** The last and the best value of a metric in each split, held-out ones first.
 * @param {Summary[]} summaries @param {string} name @returns {Column[]} */
export function resultColumns(summaries, name) {
  const results = summaries.flatMap((summary) => summary.results.filter((result) => result.name === name));
  const splits = [...new Set(results.map((result) => result.split))];
  splits.sort((a, b) => Number(a === "train") - Number(b === "train"));
  const descending = isHigherBetter(name, results);
  return splits.flatMap((split) =>
    /** @type {const} */ (["last", descending ? "max" : "min"]).map((figure) => ({
      key: `${figure === "last" ? "last" : "best"}:${split}:${name}`,
      heading: split === "train" ? name : `${split} ${name}`,
      detail: { last: "last", max: "best (max)", min: "best (min)" }[figure],
      descending,
      numeric: true,
      cell(/** @type {Summary} */ summary) {
        const result = summary.results.find((each) => each.name === name && each.split === split);
        if (!result) return NONE;
        const value = Number(result[figure]);
        const sortable = Number.isFinite(value) ? value : undefined;
        return { text: number(value, 4), value: sortable, title: result.basis };
      },
    })),
  );
}

/** By its role or its name, or else by the way in which it moved in most runs. @param {string} name @param {Result[]} results */
function isHigherBetter(name, results) {
  const words = name.replaceAll("_", " ");
  if (results[0].role === "loss" || LOWER.test(words)) return false;
  const rising = results.filter(({ first, last }) => Number(last) > Number(first));
  return HIGHER.test(words) || 2 * rising.length > results.length;
}

/** Those without a value come last, either way.
 * @template Row @param {Row[]} rows @param {(row: Row) => Cell["value"]} value @param {boolean} descending */
export function sorted(rows, value, descending) {
  const values = new Map(rows.map((row) => [row, value(row)]));
  return rows.toSorted((first, second) => {
    const [a, b] = [values.get(first), values.get(second)];
    if (a === undefined || b === undefined) return Number(a === undefined) - Number(b === undefined);
    const order = typeof a === "number" && typeof b === "number" ? a - b : NATURAL.compare(`${a}`, `${b}`);
    return descending ? -order : order;
  });
}

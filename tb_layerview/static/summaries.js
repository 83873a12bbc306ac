// The settings, results and findings of many runs, read a few at a time so that charts are not kept waiting.

import { ask, OfflineError } from "./api.js";
import { isHidden } from "./host.js";
import { state } from "./state.js";

/**
 * @typedef {object} Entry
 * @property {import("./model/results.js").Summary} [summary]
 * @property {import("./model/findings.js").Finding[]} [findings]
 * @property {string} [error]
 * @property {{results: number, findings: number}} due when each is to be asked for again
 */

const AT_ONCE = 12;
/** Runs that are not selected are not polled, so what is known of them is renewed by the clock. */
const LEAST_AGE_MS = { selected: 2_000, other: 30_000 };
/** It rests this many times as long as reading all the runs would take. */
const REST = 20;

export class Summaries {
  /** @type {Map<string, Entry>} */
  entries = new Map();
  /** @type {string[]} */
  wanted = [];
  busy = false;
  timer = 0;

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = changed;
  }

  /** @param {string} run */
  of = (run) => this.entries.get(run);

  /** @param {string[]} runs */
  async follow(runs) {
    this.wanted = runs;
    clearTimeout(this.timer);
    if (this.busy || !runs.length) return;
    this.busy = true;
    let shown = 0;
    for (let next = this.next(); next && !state.offline; next = this.next()) {
      await this.read(next.route, next.runs);
      if (performance.now() - shown < 1000) continue;
      this.changed();
      shown = performance.now();
    }
    this.busy = false;
    if (shown) this.changed();
    this.timer = setTimeout(() => this.follow(this.wanted), LEAST_AGE_MS.selected);
  }

  /** What has never been read goes first, and results before findings. */
  next() {
    const now = state.live && !isHidden() ? performance.now() : 0;
    for (const limit of [0, now]) {
      for (const route of /** @type {const} */ (["results", "findings"])) {
        const runs = this.wanted.filter((run) => (this.of(run)?.due[route] ?? 0) <= limit);
        if (runs.length) return { route, runs: runs.slice(0, AT_ONCE) };
      }
    }
    return undefined;
  }

  /** @param {"results" | "findings"} route @param {string[]} runs */
  async read(route, runs) {
    const began = performance.now();
    const answers = await Promise.allSettled(runs.map((run) => ask(route, { run })));
    const rest = ((performance.now() - began) * REST * this.wanted.length) / runs.length;
    for (const [i, answer] of answers.entries()) {
      if (answer.status === "rejected" && answer.reason instanceof OfflineError) continue;
      const entry = this.of(runs[i]) ?? { due: { results: 0, findings: 0 } };
      this.entries.set(runs[i], entry);
      const least = LEAST_AGE_MS[state.runs.includes(runs[i]) ? "selected" : "other"];
      entry.due[route] = performance.now() + Math.max(least, rest);
      if (answer.status === "rejected") entry.error = answer.reason.message;
      else if (route === "results") entry.summary = answer.value?.meta;
      else entry.findings = answer.value?.meta.findings;
    }
  }
}

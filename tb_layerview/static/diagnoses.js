// The answers that take a whole run to work out: they wait for the overview.

import { afterOverview, ask, OfflineError } from "./api.js";
import { runNamed, state, watch } from "./state.js";

/** @typedef {Map<string, {revision: string, due?: boolean, frame?: import("./api.js").Frame, error?: string}>} Answers by run */

/** The server may answer `as_of` an earlier step while a long run grows. It is then asked again whenever the run
 * has grown, and otherwise after so long, until it is up to date. */
const AGAIN_MS = 10_000;

/** Calls `react` with the answers for the loaded runs, whenever either changes.
 * @param {"findings" | "unusual"} route @param {Element} view is busy until each run has one
 * @param {(answers: Answers) => void} react */
export function followDiagnosis(route, view, react) {
  /** @type {Answers} */
  const answers = new Map();
  /** @type {Set<string>} */
  const busy = new Set();

  function refresh() {
    for (const name of answers.keys()) if (!runNamed(name)) answers.delete(name);
    for (const { name, revision } of state.loaded) {
      const known = answers.get(name);
      const current = known?.revision === revision && !(state.live && known.due);
      if (!state.offline && !busy.has(name) && !current) read(name, revision);
    }
    view.ariaBusy = `${!state.loaded.length || state.loaded.some(({ name }) => !answers.has(name))}`;
    react(answers);
  }

  /** @param {string} run @param {string} revision */
  async function read(run, revision) {
    busy.add(run);
    await afterOverview();
    try {
      const frame = await ask(route, { run }, answers.get(run)?.frame);
      const answer = { revision, frame, due: false };
      answers.set(run, answer);
      if (frame && frame.meta.as_of !== null)
        setTimeout(() => {
          answer.due = true;
          refresh();
        }, AGAIN_MS);
    } catch (error) {
      const { message } = /** @type {Error} */ (error);
      if (!(error instanceof OfflineError)) answers.set(run, { revision, error: message });
    }
    busy.delete(run);
    refresh();
  }

  watch(["loaded", "offline", "colors"], refresh);
}

// The answers that charts draw from, kept up to date for as long as a chart on screen reads them.

import { ask, OfflineError } from "./api.js";
import { state } from "./state.js";

/** @typedef {{onScreen: boolean, invalidate: () => void}} Reader */

const MAX_FEEDS = 600;

/** @type {Map<string, Feed>} In order of last use. */
const feeds = new Map();

class Feed {
  /** @type {import("./api.js").Frame | undefined} */
  frame;
  error = "";
  /** What `frame` or `error` answers, and what is wanted now. */
  answered = { window: "", revision: "" };
  wanted = { window: "", revision: "" };
  asking = false;
  /** @type {Set<Reader>} */
  readers = new Set();

  /** @param {string} route @param {{run: string}} params */
  async refresh(route, params) {
    const { window, revision } = this.wanted;
    if (this.asking || state.offline) return;
    if (window === this.answered.window && revision === this.answered.revision) return;
    const wanted = () => this.wanted.window === window && [...this.readers].some((r) => r.onScreen);
    this.asking = true;
    try {
      const frame = await ask(route, { ...params, ...JSON.parse(window) }, this.frame, wanted);
      if (frame) Object.assign(this, { frame, error: "", answered: { window, revision } });
    } catch (error) {
      if (!(error instanceof OfflineError)) {
        this.error = /** @type {Error} */ (error).message;
        this.answered = { window, revision };
      }
    }
    this.asking = false;
    for (const reader of this.readers) reader.invalidate();
    this.readers.clear();
  }
}

/**
 * What is at hand for a question, asking again where it is out of date. An answer for another `window`
 * (such as the zoom before this one) stands in meanwhile; one for other `params` never does.
 * @param {Reader} reader @param {string} route @param {{run: string}} params @param {object} window
 */
export function read(reader, route, params, window) {
  const key = route + JSON.stringify(params);
  const feed = feeds.get(key) ?? new Feed();
  feeds.delete(key);
  feeds.set(key, feed);
  if (feeds.size > MAX_FEEDS) feeds.delete(feeds.keys().next().value ?? "");

  const named = Object.values(params);
  const revisions = state.loaded.filter((run) => named.includes(run.name)).map((run) => run.revision);
  feed.wanted = { window: JSON.stringify(window), revision: revisions.join() };
  feed.refresh(route, params);
  if (feed.asking) feed.readers.add(reader);
  return { frame: feed.frame, error: feed.error, current: feed.answered.window === feed.wanted.window };
}

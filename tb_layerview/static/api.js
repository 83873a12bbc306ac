// Questions to the server's `_tab/` routes: batched, dropped when stale, answered with what is new.

import { update } from "./state.js";

/**
 * An answer: `meta` is JSON, and each column has `rows` rows (2-D arrays are flattened).
 * @typedef {{meta: any, columns: Record<string, any>, rows: number, token: string}} Frame
 * @typedef {object} Question
 * @property {string} route
 * @property {object} params
 * @property {Frame | undefined} previous
 * @property {() => boolean} wanted
 * @property {(frame: Frame | undefined) => void} resolve
 * @property {(error: Error) => void} reject
 */

const MAX_REQUESTS = 3;
const MAX_BATCH = 12;
const MAX_QUERY = 6000;
const TIMEOUT_MS = 120_000;
// The server works on one thing at a time, and these are slow the first time, so they wait for the overview.
const PATIENT = ["bands", "ridges", "histogram"];

export class OfflineError extends Error {}

/** @type {Question[]} */
let queue = [];
/** @type {string[]} The route of each request that is on its way. */
const inFlight = [];
/** @type {import("./model/excerpt.js").Excerpt | undefined} */
let saved;

/** From now on no server is asked. @param {import("./model/excerpt.js").Excerpt} excerpt */
export function answerFrom(excerpt) {
  saved = excerpt;
}

/**
 * The answer of `_tab/<route>`; undefined if it was no longer `wanted` when its turn came. Given the
 * `previous` answer, only the difference travels, and an unchanged answer is that same object.
 * @param {string} route @param {{run: string} & Record<string, unknown>} params @param {Frame} [previous]
 * @returns {Promise<Frame | undefined>}
 */
export function ask(route, params, previous, wanted = () => true) {
  return new Promise((resolve, reject) => {
    if (saved) return resolve(saved.find(route, params));
    if (!queue.length) setTimeout(send);
    queue.push({ route, params: { ...params, have: previous?.token }, previous, wanted, resolve, reject });
  });
}

/** Waits, two seconds at most, until no overview is being asked for. For slow requests that can wait. */
export async function afterOverview() {
  // A new chart asks a few frames after it is made.
  for (let i = 0; i < 4; i++) await new Promise(requestAnimationFrame);
  for (let i = 0; i < 20; i++) {
    await new Promise((done) => setTimeout(done, 100));
    if (!inFlight.includes("overview") && !queue.some((each) => each.route === "overview")) return;
  }
}

/** The name and label of each run in the logdir, and which to open. @returns {Promise<import("./model/excerpt.js").Runs>} */
export async function listRuns() {
  return saved?.runs ?? JSON.parse(new TextDecoder().decode(await get("_tab/runs", {})));
}

/** @param {string} route @param {Record<string, string>} params */
async function get(route, params) {
  const address = new URL(`../${route}?${new URLSearchParams(params)}`, import.meta.url);
  const fetched = fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const [response, body] = await Promise.all([fetched, fetched.then((it) => it.arrayBuffer())]).catch(() => {
    update({ offline: true });
    throw new OfflineError("TensorBoard is not answering.");
  });
  if (response.ok) return body;
  const ours = response.headers.get("Content-Type")?.startsWith("application/json");
  if (ours) throw new Error(JSON.parse(new TextDecoder().decode(body)).error);
  throw new Error(`TensorBoard answered with status ${response.status}; its console may say why.`);
}

function send() {
  while (inFlight.length < MAX_REQUESTS) {
    const batch = takeBatch();
    if (!batch.length) return;
    const { route } = batch[0];
    inFlight.push(route);
    get(`_tab/${route}`, { q: JSON.stringify(batch.map((question) => question.params)) })
      .then((body) => {
        for (const [i, answer] of unpack(body).entries()) {
          if (answer.error) batch[i].reject(new Error(answer.error));
          else batch[i].resolve(merge(batch[i].previous, answer));
        }
      })
      .catch((error) => {
        for (const question of batch) question.reject(error);
      })
      .finally(() => {
        inFlight.splice(inFlight.indexOf(route), 1);
        send();
      });
  }
}

function takeBatch() {
  /** @type {Question[]} */
  const batch = [];
  let length = 0;
  const overview =
    inFlight.includes("overview") || queue.some((each) => each.route === "overview" && each.wanted());
  queue = queue.filter((question) => {
    if (!question.wanted()) {
      question.resolve(undefined);
      return false;
    }
    if (overview && PATIENT.includes(question.route)) return true;
    const size = encodeURIComponent(JSON.stringify(question.params)).length;
    // An overview alone may be near the size limit of a reply.
    const fits = question.route !== "overview" && batch.length < MAX_BATCH && length + size < MAX_QUERY;
    if (batch.length && !(fits && question.route === batch[0].route)) return true;
    batch.push(question);
    length += size;
    return false;
  });
  return batch;
}

/** Reads what `_server/frames.py` packs. @param {ArrayBuffer} body @returns {any[]} */
export function unpack(body) {
  const length = new DataView(body).getUint32(0, true);
  const answers = JSON.parse(new TextDecoder().decode(new Uint8Array(body, 4, length)));
  for (const answer of answers) {
    for (const [name, column] of Object.entries(answer.columns ?? {})) {
      if (Array.isArray(column)) continue;
      const Type = column.bytes === 4 ? Float32Array : Float64Array;
      const start = 4 + length + column.offset;
      answer.columns[name] = new Type(body.slice(start, start + column.length * column.bytes));
    }
  }
  return answers;
}

/** @param {Frame | undefined} previous @param {any} answer @returns {Frame} */
function merge(previous, { token, rows, kept, meta, columns }) {
  if (previous && token === previous.token) return previous;
  if (previous && kept) {
    for (const [name, added] of Object.entries(columns)) {
      const old = previous.columns[name];
      const head = old.slice(0, (old.length / previous.rows) * kept);
      if (Array.isArray(added)) {
        columns[name] = head.concat(added);
      } else {
        columns[name] = new added.constructor(head.length + added.length);
        columns[name].set(head);
        columns[name].set(added, head.length);
      }
    }
  }
  return { token, rows, columns, meta: meta ?? previous?.meta };
}

// What the tab shares with TensorBoard's page around it: theme, address, reload button, visibility.

import { state, update, VIEW_DEFAULTS, watch } from "./state.js";

const PREFIX = "p.layerview.";
const KEYS = /** @type {(keyof typeof VIEW_DEFAULTS)[]} */ (Object.keys(VIEW_DEFAULTS));
const NUMBER_LISTS = ["colors", "zoom"];

// `frameElement` is null where the parent is of another origin, and then it is out of reach.
const page = window.frameElement ? window.parent : window;

export function followTheme() {
  const read = () => {
    const dark = page.document.body.classList.contains("dark-mode");
    document.documentElement.classList.toggle("dark", dark);
    update({ dark });
  };
  new MutationObserver(read).observe(page.document.body, { attributeFilter: ["class"] });
  read();
}

export function followAddress() {
  readAddress();
  page.addEventListener("hashchange", () => {
    // TensorBoard also changes the hash, to switch tabs.
    if (hashParts().some(isOurs)) readAddress();
    else writeAddress();
  });
  let timer = 0;
  watch(KEYS, () => {
    // Browsers limit how often a page may replace its address.
    clearTimeout(timer);
    timer = setTimeout(writeAddress, 150);
  });
}

/** @param {() => void} reload */
export function onReload(reload) {
  if (window.frameElement) Object.assign(window.frameElement, { reload, title: "Layers" });
}

export function isHidden() {
  const frame = window.frameElement;
  if (document.hidden) return true;
  return !!frame && (!frame.clientHeight || page.getComputedStyle(frame).visibility === "hidden");
}

const hashParts = () => page.location.hash.slice(1).split("&").filter(Boolean);
const isOurs = (/** @type {string} */ part) => part.startsWith(PREFIX);

function readAddress() {
  const given = new URLSearchParams(page.location.hash.slice(1));
  update(Object.fromEntries(KEYS.map((key) => [key, parse(key, given.get(PREFIX + key))])));
}

/** A value from the address, or the default where it is absent or of the wrong form.
 * @param {keyof typeof VIEW_DEFAULTS} key @param {string | null} text */
function parse(key, text) {
  const fallback = VIEW_DEFAULTS[key];
  if (text === null || typeof fallback === "string") return text ?? fallback;
  try {
    const value = JSON.parse(text);
    if (!Array.isArray(fallback)) return typeof value === typeof (fallback ?? 0) ? value : fallback;
    const type = NUMBER_LISTS.includes(key) ? "number" : "string";
    return Array.isArray(value) && value.every((item) => typeof item === type) ? value : fallback;
  } catch {
    return fallback;
  }
}

function writeAddress() {
  const text = (/** @type {unknown} */ value) => (typeof value === "string" ? value : JSON.stringify(value));
  const ours = KEYS.filter((key) => text(state[key]) !== text(VIEW_DEFAULTS[key])).map(
    (key) => `${PREFIX}${key}=${encodeURIComponent(text(state[key]))}`,
  );
  const address = new URL(page.location.href);
  address.hash = [...hashParts().filter((part) => !isOurs(part)), ...ours].join("&");
  page.history.replaceState(page.history.state, "", address);
}

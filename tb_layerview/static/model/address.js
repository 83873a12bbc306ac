// A view as the part of an address after "#", beside what TensorBoard keeps there.

const PREFIX = "p.layerview.";
const NUMBER_LISTS = ["colors", "zoom"];

const partsOf = (/** @type {string} */ hash) => hash.replace(/^#/, "").split("&").filter(Boolean);
const isOurs = (/** @type {string} */ part) => part.startsWith(PREFIX);
const text = (/** @type {unknown} */ value) => (typeof value === "string" ? value : JSON.stringify(value));

/** @param {string} hash */
export const holdsView = (hash) => partsOf(hash).some(isOurs);

/** Each key has its default where the address lacks it, or has it in a wrong form.
 * @template {Record<string, unknown>} View @param {string} hash @param {View} defaults @returns {View} */
export function viewFrom(hash, defaults) {
  const given = new URLSearchParams(hash.replace(/^#/, ""));
  const entries = Object.keys(defaults).map((key) => [
    key,
    parse(key, given.get(PREFIX + key), defaults[key]),
  ]);
  return Object.fromEntries(entries);
}

/** @param {string} hash as it is now @param {Record<string, unknown>} view @param {Record<string, unknown>} defaults */
export function hashWith(hash, view, defaults) {
  const ours = Object.keys(defaults)
    .filter((key) => text(view[key]) !== text(defaults[key]))
    .map((key) => `${PREFIX}${key}=${encodeURIComponent(text(view[key]))}`);
  return [...partsOf(hash).filter((part) => !isOurs(part)), ...ours].join("&");
}

/** @param {string} key @param {string | null} given @param {unknown} fallback */
function parse(key, given, fallback) {
  if (given === null || typeof fallback === "string") return given ?? fallback;
  try {
    const value = JSON.parse(given);
    if (!Array.isArray(fallback)) return typeof value === typeof (fallback ?? 0) ? value : fallback;
    const type = NUMBER_LISTS.includes(key) ? "number" : "string";
    return Array.isArray(value) && value.every((item) => typeof item === type) ? value : fallback;
  } catch {
    return fallback;
  }
}

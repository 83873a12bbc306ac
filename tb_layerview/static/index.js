// TensorBoard imports this module into the tab's frame and calls `render`.

import { h } from "./dom.js";
import { followAddress, followTheme } from "./host.js";
import { followRuns } from "./live.js";

const STYLES = ["theme", "controls", "toolbar", "tree", "views", "sections", "findings", "charts"];

export function render() {
  document.title = "Layers";
  return start((file) => new URL(file, import.meta.url).href);
}

/** @param {(file: string) => string} addressOf a file below static/ */
export async function start(addressOf) {
  document.documentElement.lang = "en";
  followTheme();
  followAddress();
  // The server reads the run while the views are still loading.
  followRuns();
  // Charts take their colours and sizes from the style sheets.
  const styles = STYLES.map((name) => loadStyle(addressOf(`styles/${name}.css`)));
  const [{ pageParts }] = await Promise.all([import("./views/page.js"), ...styles]);
  document.body.append(...pageParts());
}

/** @param {string} href */
function loadStyle(href) {
  return new Promise((done) =>
    document.head.append(h("link", { rel: "stylesheet", href, load: done, error: done })),
  );
}

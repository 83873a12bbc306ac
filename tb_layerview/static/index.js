// TensorBoard imports this module into the tab's frame and calls `render`.

import { h } from "./dom.js";
import { followAddress, followTheme } from "./host.js";
import { followRuns } from "./live.js";

export async function render() {
  document.documentElement.lang = "en";
  document.title = "Layers";
  followTheme();
  followAddress();
  // The server reads the run while the views are still loading.
  followRuns();
  // Charts take their colours and sizes from the style sheet.
  const href = new URL("style.css", import.meta.url).href;
  const styled = new Promise((done) =>
    document.head.append(h("link", { rel: "stylesheet", href, load: done, error: done })),
  );
  const [{ pageParts }] = await Promise.all([import("./views/page.js"), styled]);
  document.body.append(...pageParts());
}

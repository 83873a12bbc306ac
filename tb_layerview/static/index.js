// TensorBoard imports this module into the tab's frame and calls `render`.

import { h } from "./dom.js";
import { followAddress, followTheme } from "./host.js";
import { followRuns } from "./live.js";
import { chainsView } from "./views/chains.js";
import { compareView } from "./views/compare.js";
import { findingsView } from "./views/findings.js";
import { metricsView } from "./views/metrics.js";
import { overviewView } from "./views/overview.js";
import { sectionsView } from "./views/sections.js";
import { statusView } from "./views/status.js";
import { toolbarView } from "./views/toolbar.js";
import { treeView } from "./views/tree.js";

/** The main column, top to bottom. A view returns its element, and hides it while it has nothing to show. */
const VIEWS = [statusView, findingsView, compareView, chainsView, metricsView, overviewView, sectionsView];

export async function render() {
  document.documentElement.lang = "en";
  document.title = "Layers";
  followTheme();
  followAddress();
  // Charts take their colours and sizes from the style sheet.
  const href = new URL("style.css", import.meta.url).href;
  await new Promise((done) =>
    document.head.append(h("link", { rel: "stylesheet", href, load: done, error: done })),
  );
  const main = h("main", {}, ...VIEWS.map((view) => view()));
  document.body.append(toolbarView(), h("div", { class: "columns" }, treeView(), main));
  followRuns();
}

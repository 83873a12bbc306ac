// Why there is nothing, or less than expected, to see; and what to do about it.

import { fill, h } from "../dom.js";
import { state, watch } from "../state.js";

const KERAS = `from tb_layerview.keras import LayerView

model.fit(x, y, callbacks=[LayerView("logs/run1")])`;

export function statusView() {
  const element = h("div", { class: "status", role: "status" });
  let shown = "";
  watch(["names", "loaded", "problems", "offline"], () => {
    const parts = [...messages()];
    const text = parts.map((part) => part.textContent).join();
    if (text !== shown) fill(element, ...parts);
    shown = text;
    element.hidden = !parts.length;
  });
  return element;
}

function* messages() {
  const banner = (/** @type {string} */ text) => h("p", { class: "banner" }, text);
  if (state.offline) {
    yield banner(
      "TensorBoard is not answering. If it was stopped, start it again; the tab reconnects by itself.",
    );
  } else if (state.names?.length === 0) {
    yield h(
      "div",
      { class: "empty" },
      h("h2", {}, "No runs yet"),
      h("p", {}, "Add the callback to your training, with a directory below TensorBoard’s --logdir:"),
      h("pre", {}, KERAS),
      h(
        "p",
        {},
        "A run appears here seconds after its first batch. If it does not, run ",
        h("code", {}, "tb-layerview doctor LOGDIR"),
        ".",
      ),
    );
  } else {
    yield* state.problems.map((problem) => banner(`${problem} Choose runs under Runs.`));
    if (!state.loaded.length && !state.problems.length) yield h("p", { class: "muted" }, "Reading the logs…");
    for (const { name, layout } of state.loaded) {
      if (!layout.nodes.length && !layout.scalars.length && !layout.sampler)
        yield h("p", { class: "muted" }, `${name} has no metrics or layers yet.`);
    }
  }
}

import assert from "node:assert/strict";
import { test } from "node:test";
import { hashWith, holdsView, viewFrom } from "../../tb_layerview/static/model/address.js";
import { VIEW_DEFAULTS } from "../../tb_layerview/static/state.js";

test("a view comes back from its address, whatever its names hold", () => {
  const view = {
    ...VIEW_DEFAULTS,
    runs: ["a&b=c", "名 #%+"],
    filter: "x&p.layerview.step=3",
    step: 7,
    zoom: [1, 9],
    live: false,
  };
  const hash = hashWith("#layerview&p.layerview.scope=old&regexInput=a", view, VIEW_DEFAULTS);
  assert.deepEqual(viewFrom(hash, VIEW_DEFAULTS), view);
  assert.match(hash, /^layerview&regexInput=a&p\./);
});

test("defaults are left out, and stand in for what makes no sense", () => {
  assert.equal(holdsView(hashWith("#layerview", VIEW_DEFAULTS, VIEW_DEFAULTS)), false);
  const hash = '#p.layerview.zoom=["a"]&p.layerview.step=x&p.layerview.live=3&p.layerview.runs=[1]';
  assert.deepEqual(viewFrom(hash, VIEW_DEFAULTS), VIEW_DEFAULTS);
});

test("the keys of the first release's links are still read, and one that is gone is passed over", () => {
  const old = {
    ...{
      runs: ["a"],
      colors: [2],
      filter: "f",
      scope: "s",
      layer: "l",
      collapsed: ["c"],
      step: 1,
      zoom: [1, 3],
    },
    ...{ live: false, view: "both", smoothing: 0.5, logY: true, x: "time", superseded: true },
    ...{ statistic: "dead", compare: "ratio", against: "b", draw: "ridges", axis: "log", split: "test" },
    ...{ parameters: 9, elements: ["0:w"] },
  };
  const parts = Object.entries(old).map(
    ([key, value]) => `p.layerview.${key}=${typeof value === "string" ? value : JSON.stringify(value)}`,
  );
  assert.deepEqual(viewFrom(`#layerview&p.layerview.metrics=5&${parts.join("&")}`, VIEW_DEFAULTS), {
    ...VIEW_DEFAULTS,
    ...old,
  });
});

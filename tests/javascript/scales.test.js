import assert from "node:assert/strict";
import { test } from "node:test";
import { linear, padded, steady, withTails } from "../../tb_layerview/static/charts/scales.js";
import { csv } from "../../tb_layerview/static/model/format.js";
import { againstHistory, pick } from "../../tb_layerview/static/model/grids.js";
import { calmSpan, spikeNear } from "../../tb_layerview/static/model/history.js";
import { range } from "./runs.js";

const close = (a, b, room) => assert.ok(Math.abs(a - b) <= room, `${a} is not ${b}`);

test("labels are short and true, however far from zero and however close together the values are", () => {
  for (const middle of [0, 1, -0.73, 3e-7, 2459000.5, -8.1e12]) {
    for (const share of [3, 0.1, 1e-3, 1e-6, 1e-9]) {
      const width = (Math.abs(middle) || 1) * share;
      const ticks = linear([middle - width, middle + width], 0, 100).ticks(4);
      assert.ok(ticks.length >= 2);
      for (const { value, label, offset = 0 } of ticks) {
        assert.ok(label.length <= 8, label);
        close(Number(label) + offset, value, width / 100);
      }
    }
  }
});

test("rounding noise takes no height, and a real change does", () => {
  const height = (low, high) => {
    const { at } = linear(padded(steady([low, high])), 0, 1);
    return at(high) - at(low);
  };
  assert.ok(height(0.9999999, 1.0000001) < 0.001 && height(0.98, 0.99) > 0.8);
});

test("a scale with tails can be read backwards, in the tails too", () => {
  const scale = withTails([0, 1], [-50, 1e9], 100, 0);
  for (const value of [-50, -3, 0.2, 1, 40, 1e9])
    close(scale.invert(scale.at(value)), value, Math.abs(value) * 1e-9 + 1e-9);
});

test("an explosion, sudden or gradual, short or long, is left out of the history", () => {
  const steps = range(200);
  const explosions = [
    (i) => (i === 120 ? 1e3 : 0),
    (i) => (i > 190 ? 2 ** (i - 190) : 0),
    (i) => (i > 40 ? 1e6 : 0),
  ];
  for (const explosion of explosions) {
    const values = steps.map((i) => 1 / (1 + i) + explosion(i));
    assert.ok(calmSpan(steps, values, values)[1] <= 2);
  }
  assert.deepEqual(calmSpan([62, 124, 186, 202], [-1, -1, -1, -1e9], [1, 1, 1, 1e9]), [-1, 1]);
});

test("growth from zero, or from a tiny start, is no explosion", () => {
  const steps = [0, 1, 2, 4, 8, 16, 32, 64, 128, 256];
  for (const grow of [(step) => step, (step) => step ** 2, (step) => (step < 3 ? 1e-9 : 1)]) {
    const values = steps.map(grow);
    assert.equal(calmSpan(steps, values, values)[1], values.at(-1));
  }
});

test("the read-out snaps to a spike in either direction, and not to noise", () => {
  const steps = range(100).map((i) => i * 128);
  const points = {
    min: steps.map((_, i) => 1 - (i % 3) / 10),
    max: steps.map((_, i) => 1.2 + (i % 5) / 10),
    min_step: steps,
    max_step: steps,
  };
  assert.equal(spikeNear(points, 50, 6400, 400), undefined);
  points.max[52] = 9;
  points.min[20] = -9;
  assert.deepEqual(spikeNear(points, 50, 6400, 400), { index: 52, step: 6656, value: 9 });
  assert.equal(spikeNear(points, 21, 2688, 400).value, -9);
  assert.equal(spikeNear(points, 40, 5120, 400), undefined);
});

function gridOf(rows) {
  const steps = range(rows[0].length);
  const values = Float32Array.from(steps.flatMap((i) => rows.map((row) => row[i])));
  const paths = range(rows.length).map(String);
  return pick({ meta: { paths }, columns: { steps, first: steps, last: steps, values } }, paths);
}

test("a CSV has NaN for NaN, Infinity for Inf, and nothing for what was not recorded", () => {
  const grid = gridOf([[0, Number.NaN, Infinity, 3.4028234e38]]);
  assert.equal(csv([range(4).map((i) => grid.written(0, i))]), "0,,NaN,Infinity\r\n");
});

test("text that a spreadsheet would run stays text in a CSV", () => {
  const names = ["=SUM(1)", "  =1", "＠x", "\tx", "a=b", -1];
  assert.equal(csv([names]), "'=SUM(1),'  =1,'＠x,'\tx,a=b,-1\r\n");
});

test("an explosion takes one decade of the colours, and each row can be set against its own median", () => {
  const grid = gridOf([
    [1, 2, 2, 2, 2, 2, 2, 1e20],
    [4, 4, 4, 4, 4, 4, 8, 4],
  ]);
  assert.deepEqual([grid.span, grid.exceeded], [[1, 80], true]);
  assert.deepEqual([againstHistory(grid).value(0, 0), againstHistory(grid).value(1, 6)], [0.5, 2]);
});

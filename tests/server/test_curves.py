import numpy as np
import pytest

from tb_layerview._server import curves, frames
from tb_layerview._server.frames import Frame

EVERYTHING = (-(2**53), 2**53)


@pytest.mark.parametrize("seed", range(40))
def test_buckets_match_a_loop_over_their_points(seed):
    rng = np.random.default_rng(seed)
    steps = np.sort(rng.integers(-20, rng.choice([5, 300, 10**6]), rng.integers(0, 400)))
    values = rng.choice([np.nan, np.inf, *rng.normal(size=8)], len(steps))
    window = tuple(np.sort(rng.integers(-30, 320, 2)).tolist()) if seed % 2 else EVERYTHING
    limit = int(rng.integers(1, 60))
    columns = curves.reduce(steps, values, window, limit)

    assert len(columns["last"]) <= limit + 3
    assert np.all(columns["first"][1:] > columns["last"][:-1])
    within = (columns["first"] >= window[0]) & (columns["last"] <= window[1])
    assert columns["count"][within].sum() == np.sum((steps >= window[0]) & (steps <= window[1]))
    for i, (first, last) in enumerate(zip(columns["first"], columns["last"], strict=True)):
        points = [(v, s) for s, v in zip(steps, values, strict=True) if first <= s <= last]
        finite = [point for point in points if np.isfinite(point[0])]
        assert (columns["count"][i], columns["nonfinite"][i]) == (len(points), len(points) - len(finite))
        if not finite:
            assert np.isnan([columns[name][i] for name in ("mean", "min", "max")]).all()
            continue
        assert columns["mean"][i] == pytest.approx(np.mean([value for value, _ in finite]))
        for name, choose in (("min", min), ("max", max)):
            assert (columns[name][i], columns[f"{name}_step"][i]) == choose(finite, key=lambda p: p[0])


def test_one_step_in_a_million_keeps_its_height_at_every_zoom_and_in_small_replies():
    steps, values = np.arange(1, 10**6 + 1), np.ones(10**6)
    values[654_320] = 100
    for reach in (10**6, 10**5, 10**3, 3):
        columns = curves.reduce(steps, values, (654_321 - reach, 654_321 + reach), 800)
        assert columns["max_step"][columns["max"] == 100].tolist() == [654_321]
        assert len(frames.pack([frames.difference(Frame({}, columns), "")] * 12)) < 10**6


def test_buckets_stay_as_they_are_while_a_run_grows():
    values = np.random.default_rng(0).normal(size=5000)
    before, after = (curves.reduce(np.arange(n), values[:n], EVERYTHING, 100) for n in (4000, 5000))
    np.testing.assert_array_equal(before["mean"][:-1], after["mean"][: len(before["mean"]) - 1])

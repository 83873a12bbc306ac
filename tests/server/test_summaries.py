"""What the server works out from a whole run: its results, its every-step norms, and its unusual layers."""

from dataclasses import replace

import numpy as np
import pytest

from tb_layerview._core.peaks import Peaks
from tb_layerview._core.series import ScalarKey, Series
from tb_layerview._core.tree import Node
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.part import Part
from tb_layerview._server import curves, overview, results, unusual
from tb_layerview._server.query import Query

LAYERS = [f"layers/{block}/{role}" for block in range(8) for role in ("query", "value")]
ODD = LAYERS.index("layers/5/value")


def answer(route, part, **given):
    log = RunLog("run", [part])
    return route(Query({"run": "run", **given}, None, lambda _: log))


def norms(steps, seed=0):
    """Blocks differ by nature, all move together from batch to batch, and each has its own noise."""
    rng = np.random.default_rng(seed)
    return np.exp(
        rng.normal(0, 0.7, len(LAYERS))
        + rng.normal(0, 1, (steps, 1))
        + rng.normal(0, 0.2, (steps, len(LAYERS)))
    )


def peaks(values, first=1, window=1):
    windows = values.reshape(-1, window, values.shape[1])
    steps = first + window * np.arange(len(windows))
    largest, offsets = windows.max(axis=1).astype(np.float32), windows.argmax(axis=1).astype(np.uint8)
    return Peaks(np.arange(values.shape[1]), steps, steps.astype(float), largest, offsets)


def with_peaks(*blocks, layers=LAYERS):
    return Part(None, nodes=tuple(map(Node, layers)), peaks=blocks, peak_scopes=dict(enumerate(layers)))


def standing_out(part):
    return [(each.path, each.step) for each in unusual.oddities(RunLog("run", [part])) if each.stands_out]


@pytest.mark.parametrize("seed", range(5))
def test_a_sudden_change_or_a_spike_stands_out_at_its_step_and_noise_or_a_drift_does_not(seed):
    for factors, expected in (
        (np.ones(300), []),
        (np.geomspace(1, 0.1, 300), []),
        (np.where(np.arange(1, 301) >= 170, 10, 1), [(LAYERS[ODD], 170)]),
        (np.where(np.arange(1, 301) >= 170, 0.01, 1), [(LAYERS[ODD], 170)]),
        (np.where(np.arange(1, 301) == 88, 100, 1), [(LAYERS[ODD], 88)]),
        (np.full(300, 1000), [(LAYERS[ODD], None)]),
    ):
        values = norms(300, seed)
        values[:, ODD] *= factors
        assert standing_out(with_peaks(peaks(values))) == expected


def test_a_spike_late_in_a_long_run_keeps_its_step_among_windows():
    values = norms(64_000)
    values[40_009, ODD] *= 1e4
    windows = peaks(values, window=16)
    assert standing_out(with_peaks(windows)) == [(LAYERS[ODD], 40_010)]

    part = with_peaks(windows, peaks(values[40_004:40_014], first=40_005))
    for window in ({}, {"from": 39_990, "to": 40_030}):
        frame = answer(overview.overview, part, statistic="gradient_peak", **window)
        column = frame.columns["values"][:, ODD]
        assert frame.columns["steps"][column == np.float32(values[40_009, ODD])].tolist() == [40_010]


def test_a_group_has_the_norm_of_its_members():
    layers = [f"block_{i}_{role}" for i in (1, 2) for role in ("conv", "bn")]
    frame = answer(
        overview.overview,
        with_peaks(peaks(np.array([[3.0, 4, 5, 12]])), layers=layers),
        statistic="gradient_peak",
    )
    assert (frame.meta["paths"][4:], frame.columns["values"][0, 4:].tolist()) == (
        ["block_1", "block_2"],
        [5, 13],
    )


def test_a_result_is_of_epochs_or_passes_or_stretches_and_never_of_one_batch():
    def series(steps, values):
        return (Series(np.array(steps), np.array(values, float), np.zeros(len(steps))),)

    scalars = {
        ScalarKey("loss", "train", "batch"): series(range(100), [2] * 90 + [1] * 9 + [11]),
        ScalarKey("loss", "validation", "batch"): series([50, 50, 99, 99], [0.1, 0.1, 0.256, 0.084]),
        ScalarKey("accuracy", "train", "batch"): series([1], [1]),
        ScalarKey("accuracy", "train", "epoch"): series([50, 99], [0.7, np.nan]),
        ScalarKey("lr", "train", "batch"): series([1, 2, 3], [0, 3e-4, 1e-4]),
    }
    meta = answer(results.results, replace(with_peaks(), scalars=scalars)).meta
    found = [[each["last"], each["min"]] for each in meta["results"]]
    np.testing.assert_allclose(found, [[2, 2], [0.17, 0.1], [np.nan, 0.7]])
    assert meta["rates"] == {"lr": 3e-4}


@pytest.mark.parametrize("weight", [0.01, 0.6, 0.99])
def test_smoothing_matches_a_loop_and_passes_over_nan(weight):
    values = np.random.default_rng(0).normal(size=3000)
    values[[0, 7, 500]], values[40] = np.nan, 1e30
    expected, total, count = [], 0.0, 0.0
    for value in values:
        if np.isfinite(value):
            total, count = total * weight + value, count * weight + 1
        expected.append(total / count if np.isfinite(value) else np.nan)
    np.testing.assert_allclose(curves.smoothed(values, weight), expected, rtol=1e-9, atol=1e-12)

"""A layer's several calls in one step, against NumPy on all their outputs together."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tb_layerview._measuring import pooling
from tests.measuring.checks import assert_describes, guard, normal
from tests.measuring.places import PLACES, converter

pytestmark = pytest.mark.slow

SMALL, LARGE = 500, 40_000
FIRSTS = {
    "zeros": lambda x: x * 0,
    "tiny": lambda x: x * np.float32(1e-20),
    "far away": lambda x: x + 300,
    "nan": lambda x: x * np.nan,
}


@pytest.fixture(params=PLACES, ids="-".join)
def convert(request, monkeypatch):
    return converter(*request.param, monkeypatch)


@pytest.fixture(params=["host", "device"])
def in_torch(request, monkeypatch):
    return converter("torch", request.param, monkeypatch)


def pool(outputs, function=None, axis=-1, masks=None, stable=False):
    calls = []
    for output, mask in zip(outputs, masks or [None] * len(outputs), strict=True):
        pooling.append(calls, pooling.measure(output, function, axis, mask, stable=stable))
    return pooling.pooled({"layer": calls}, guard())["layer"]


@pytest.mark.parametrize("first", FIRSTS)
@pytest.mark.parametrize(("size", "stable"), [(SMALL, False), (LARGE, False), (LARGE, True)])
def test_the_bins_suit_all_calls_whatever_the_first_was(convert, first, size, stable):
    outputs = [FIRSTS[first](normal(size)), normal(size, seed=1) * 20, normal(size, seed=2) * 30]
    found = pool([convert(x) for x in outputs], stable=stable)
    exact = stable or size == SMALL
    assert_describes(found, *outputs, bins=0.002 if found.estimated else 0)
    assert not (exact and found.estimated)
    later = np.sort(outputs[1]).searchsorted(found.grid.edges())
    assert np.diff(later).max() < 0.2 * size


def test_calls_that_fit_one_grid_are_exact(convert):
    rng = np.random.default_rng(0)
    outputs = [np.zeros(LARGE), rng.uniform(0, 1, LARGE), rng.uniform(0.25, 0.5, LARGE)]
    outputs = [x.astype(np.float32) for x in outputs]
    found = pool([convert(x) for x in outputs])
    assert_describes(found, *outputs)
    assert not found.estimated


def test_an_outlier_of_one_call_keeps_its_own_bin(in_torch):
    outputs = [normal(LARGE) * 0.01, normal(LARGE, seed=1)]
    outputs[0][7] = 1e4
    found = pool([in_torch(x) for x in outputs])
    edges = found.grid.edges()
    assert set(found.below[(edges > 8) & (edges <= 1e4)]) == {2 * LARGE - 1}


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_an_output_is_not_kept_and_may_be_overwritten(in_torch, size):
    array = normal(size)
    output = in_torch(array).detach()
    storage = weakref.ref(output.untyped_storage())
    call = pooling.measure(output, None, -1)
    output.zero_()
    del output
    gc.collect()
    assert storage() is None
    assert_describes(pooling.pooled({"x": [call]}, guard())["x"], array)


def held_bytes(value, seen):
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        return value.nbytes if value.base is None else held_bytes(value.base, seen)
    if torch.is_tensor(value):
        return value.untyped_storage().nbytes()
    inside = value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
    return sum(held_bytes(each, seen) for each in inside)


@pytest.mark.parametrize(("rows", "count"), [(16, 5000), (300, 1200)])
def test_a_cell_that_is_called_thousands_of_times_takes_bounded_memory(in_torch, rows, count):
    alive = np.arange(64) >= 3
    base = np.maximum(normal(rows + count, 64), 0) * alive
    outputs = [base[i : i + rows] * np.float32(i / count) for i in range(count)]
    calls, most = [], 0
    for i, output in enumerate(outputs):
        pooling.append(calls, pooling.measure(in_torch(output), "relu", -1))
        most = max(most, held_bytes(calls, set()) if i % 21 == 0 else 0)
    assert 0 < most < 5 * 2**20 < sum(x.nbytes for x in outputs) / 3
    found = pooling.pooled({"cell": calls}, guard())["cell"]
    assert_describes(found, *outputs, bins=0.003)
    assert (found.statistics.units, found.statistics.dead) == (64, 3)


def test_many_small_masked_calls_stay_exact(in_torch):
    outputs = [normal(4, 8, seed=i) * i for i in range(200)]
    masks = [normal(4, seed=i) > 0 for i in range(200)]
    found = pool([in_torch(x) for x in outputs], masks=[in_torch(mask) for mask in masks])
    assert_describes(found, *(x[mask] for x, mask in zip(outputs, masks, strict=True)))
    assert not found.estimated


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize(("length", "share"), [(5, 0.5), (200, 0.5), (3000, 0.5), (3000, 0.002), (3000, 0)])
def test_masked_positions_count_for_nothing(convert, stable, length, share):
    output, mask = np.tanh(normal(4, length, 32)), np.random.default_rng(0).random((4, length)) < share
    output[..., :2] = 1
    output[~mask] = [np.nan, 0, 1e9, 0.5] * 8
    found = pool([convert(output)], "tanh", masks=[convert(mask)], stable=stable)
    assert_describes(found, output[mask])
    np.testing.assert_equal(found.statistics[-3:], (32, np.nan, 2) if share else (np.nan,) * 3)


def test_a_mask_of_another_shape_is_ignored(convert):
    output = normal(4, 6)
    assert_describes(pool([convert(output)], masks=[convert(np.zeros(6, bool))]), output)


def test_a_module_that_serves_several_widths_has_the_units_of_each_call(convert):
    outputs = [np.maximum(normal(rows, width), 0) for rows, width in [(5000, 4), (50, 4), (50, 6)]]
    outputs[0][:, 0] = 0
    found = pool([convert(x) for x in outputs], "relu").statistics
    assert (found.units, found.dead) == (14, 1)

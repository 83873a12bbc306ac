"""Measuring without a recorder, and checking the result against NumPy."""

import numpy as np

from tb_layerview._core.guard import Guard
from tb_layerview._measuring.measure import Measurements
from tests.reference import summarize


def guard():
    return Guard(lambda reason, path: None)


def measurements(kind="weights", origins=None):
    return Measurements(kind, guard(), None, origins, writes=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_describes(histogram, *arrays, bins=0.0, ranks=0.005):
    """`bins` is the share of the elements by which a cumulative count may be off, and `ranks` a quantile."""
    true = summarize(np.concatenate([np.ravel(array).astype(np.float64) for array in arrays]))
    found, finite = histogram.statistics, true.finite
    assert found[:3] == (true.count, true.zeros, true.count - len(finite))
    assert histogram.magnitudes.sum() == len(finite)
    assert (histogram.magnitudes >= 0).all()
    assert (np.diff(histogram.below) >= 0).all()
    assert np.abs(histogram.below - finite.searchsorted(histogram.grid.edges())).max() <= bins * len(finite)
    if not len(finite):
        assert np.isnan([*found[3:7], *histogram.knots]).all()
        return
    assert (found.min, found.max) == (finite[0], finite[-1])
    assert abs(found.mean - true.mean) <= 1e-4 * true.std
    assert abs(found.std - true.std) <= 1e-4 * true.std
    levels = np.linspace(0, 1, len(histogram.knots))
    assert (histogram.knots >= true.quantile(levels - ranks, "lower")).all()
    assert (histogram.knots <= true.quantile(levels + ranks, "higher")).all()

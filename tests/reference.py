"""Slow, obvious versions of what the package computes quickly, and the accuracy that it promises."""

import math
from dataclasses import dataclass

import numpy as np
import pytest


@dataclass
class Summary:
    count: int
    zeros: int
    finite: np.ndarray
    """Sorted, as float64."""
    mean: float = math.nan
    std: float = math.nan
    l2: float = math.nan

    def quantile(self, q, method):
        return np.quantile(self.finite, np.clip(q, 0, 1), method=method)


def summarize(array):
    values = np.asarray(array).astype(np.float64).ravel()
    summary = Summary(values.size, int(np.sum(values == 0)), np.sort(values[np.isfinite(values)]))
    if len(summary.finite):
        # Dividing by a power of two is exact, and keeps the squares of 1e200 finite.
        scale = 2.0 ** (math.frexp(np.abs(summary.finite).max())[1] - 1)
        scaled = summary.finite / scale
        offsets = scaled - scaled[len(scaled) // 2]
        summary.mean = float(scaled[len(scaled) // 2] + offsets.mean()) * scale
        summary.std = float(offsets.std()) * scale
        summary.l2 = float(np.linalg.norm(scaled)) * scale
    return summary


def assert_matches(histograms, i, array):
    """Snapshot `i` of a reader's `Histograms` describes `array` as accurately as the docs say."""
    true, h = summarize(array), histograms
    finite = true.finite
    assert (h.count[i], h.zeros[i], h.nonfinite[i]) == (true.count, true.zeros, true.count - len(finite))
    edges, counts = h.bins(i)
    assert counts.sum() == len(finite)
    assert len(edges) == len(counts) + 1
    if not len(finite):
        assert np.isnan([h.min[i], h.max[i], h.mean[i], h.std[i], h.quantiles([0.5])[i, 0]]).all()
        return

    assert (h.min[i], h.max[i]) == (finite[0], finite[-1])
    assert abs(h.mean[i] - true.mean) <= 1e-4 * true.std + 2 * np.spacing(abs(true.mean) / 2) * 2
    assert h.std[i] == pytest.approx(true.std, rel=1e-4, abs=1e-320)
    assert h.l2[i] == pytest.approx(true.l2, rel=1e-4, abs=1e-320)

    levels = np.linspace(0, 1, 334)
    slack = 1e-3 * true.quantile(0.99, "higher") - 1e-3 * true.quantile(0.01, "lower")
    found = h.quantiles(levels)[i]
    with np.errstate(over="ignore"):
        assert (found >= true.quantile(levels - 0.01, "lower") - slack).all()
        assert (found <= true.quantile(levels + 0.01, "higher") + slack).all()

    assert (edges[1:] > edges[:-1]).all()
    assert (counts >= 0).all()
    assert edges[0] == finite[0]
    assert edges[-1] >= finite[-1]
    below = np.searchsorted(finite, edges[1:-1])
    allowed = 0.005 * len(finite) if true.count > 2**19 else 0
    assert np.abs(np.cumsum(counts)[:-1] - below).max(initial=0) <= allowed

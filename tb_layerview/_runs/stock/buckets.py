"""What can be told from a stock histogram, taking each bin's elements as evenly spread over it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.distribution import NO_BINS, NO_MAGNITUDES, Bins, Distribution, Magnitudes
from tb_layerview._core.grid import LOWEST_EXPONENT, MAGNITUDE_BINS, MAX_BINS
from tb_layerview._core.histogram import KNOT_LEVELS

Floats = NDArray[np.float64]

COLUMNS = ("size", "min", "max", "mean", "std")
_OCTAVES = 24
"""How far below the largest magnitude the estimate goes; the lowest bin holds the rest."""


def statistics(histograms: list[NDArray[Any]]) -> Floats:
    """A row of `COLUMNS` for each histogram; NaN where it has no usable bins."""
    sound = [_rows(histogram) for histogram in histograms]
    owners = np.repeat(np.arange(len(sound)), [len(h) for h in sound])
    rows = np.concatenate([np.empty((0, 3)), *sound])
    kept = _usable(rows)
    owners, (left, right, count) = owners[kept], rows[kept].T

    low, high = np.full(len(sound), np.inf), np.full(len(sound), -np.inf)
    np.minimum.at(low, owners, left)
    np.maximum.at(high, owners, right)
    with np.errstate(all="ignore"):
        size = np.bincount(owners, count, len(sound))
        middle = left / 2 + right / 2
        mean = np.bincount(owners, count * middle, len(sound)) / size
        std = np.sqrt(np.bincount(owners, count * (middle - mean[owners]) ** 2, len(sound)) / size)
    result: Floats = np.stack([np.rint(size), low, high, mean, std], axis=1)
    result[size == 0] = np.nan
    return result


def distribution(histogram: NDArray[Any]) -> Distribution:
    rows = _rows(histogram)
    rows = rows[_usable(rows)]
    if not len(rows):
        return Distribution(np.full(len(KNOT_LEVELS), np.nan), NO_BINS, NO_MAGNITUDES, True)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    # The share below each edge, as a line through these corners.
    edges = np.maximum.accumulate(rows[:, :2].reshape(-1))
    ranks = np.concatenate([[0], np.cumsum(rows[:, 2])]).repeat(2)[1:-1]
    knots = np.interp(KNOT_LEVELS * ranks[-1], ranks, edges)
    return Distribution(knots, _bins(edges, ranks, knots), _magnitudes(edges, ranks), True)


def _rows(histogram: NDArray[Any]) -> Floats:
    rows = histogram.astype(np.float64) if histogram.shape[1:] == (3,) else np.empty((0, 3))
    # The fast loader puts a PyTorch histogram's minimum in an empty first row, ahead of a wider bin.
    if len(rows) > 1 and rows[0, 0] > rows[0, 1]:
        rows[1, 0] = min(rows[0, 0], rows[1, 1])
    return rows


def _usable(rows: Floats) -> NDArray[np.bool_]:
    usable: NDArray[np.bool_] = np.isfinite(rows).all(axis=1) & (rows[:, 2] > 0) & (rows[:, 2] < 2**53)
    return usable


def _bins(corners: Floats, ranks: Floats, knots: Floats) -> Bins:
    low, high = corners[0], corners[-1]
    if low == high:
        return Bins(np.array([low, np.nextafter(low, np.inf)]), _counts(np.array([0, ranks[-1]])), (0, 1))
    # Neighbouring edges that differ by rounding alone would leave slivers between bins.
    edges = np.append(np.unique(corners[:-1:2]), high)
    gaps = corners[1:-1:2][corners[2::2] - corners[1:-1:2] > 1e-6 * (high - low)]
    edges = np.unique(np.concatenate([edges, gaps]))
    tails = False, False
    if len(edges) > MAX_BINS + 1:
        # PyTorch's hundreds of bins crowd around zero, and cannot be drawn as they are.
        margin = (knots[-2] - knots[1]) / 4
        start, stop = (max(low, knots[1] - margin), min(high, knots[-2] + margin)) if margin else (low, high)
        edges = np.unique(np.concatenate([[low], np.linspace(start, stop, MAX_BINS + 1), [high]]))
        tails = start > low, stop < high
    below = np.interp(edges, corners, ranks)
    below[0], below[-1] = 0, ranks[-1]
    return Bins(edges, _counts(below), (int(tails[0]), len(edges) - 1 - int(tails[1])))


def _magnitudes(corners: Floats, ranks: Floats) -> Magnitudes:
    largest = max(-corners[0], corners[-1])
    if not largest:
        return NO_MAGNITUDES
    top = min(max(math.frexp(largest)[1], LOWEST_EXPONENT + 1), LOWEST_EXPONENT + MAGNITUDE_BINS)
    bottom = max(top - _OCTAVES, LOWEST_EXPONENT)
    # A value on an edge belongs to the bin of larger magnitudes.
    edges = np.nextafter(np.ldexp(1.0, np.arange(bottom, top + 1)), 0)
    edges[0], edges[-1] = 0, np.inf
    negative = -_counts(np.interp(-edges, corners, ranks, left=0))
    positive = _counts(np.interp(edges, corners, ranks, left=0))
    occupied = np.flatnonzero(negative + positive)
    if not len(occupied):
        return NO_MAGNITUDES
    span = slice(int(occupied[0]), int(occupied[-1]) + 1)
    return Magnitudes(bottom + span.start, negative[span], positive[span])


def _counts(below: Floats) -> NDArray[np.int64]:
    return np.diff(np.rint(below)).astype(np.int64)

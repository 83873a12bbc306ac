"""Distributions: the shape of a tensor at one step as readers see it, whoever wrote the log."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.grid import LOWEST_EXPONENT, MAGNITUDE_BINS, TAIL_BINS, Grid


@dataclass(frozen=True, eq=False)
class Bins:
    """Counts between rising edges. Bins outside `counts[bulk[0]:bulk[1]]` are the tails."""

    edges: NDArray[np.float64]
    counts: NDArray[np.int64]
    bulk: tuple[int, int]


NO_BINS = Bins(np.zeros(1), np.zeros(0, np.int64), (0, 0))


@dataclass(frozen=True, eq=False)
class Magnitudes:
    """Entry i counts the elements of that sign with 2**(exponent + i) <= |x| < twice that."""

    exponent: int
    negative: NDArray[np.int64]
    positive: NDArray[np.int64]


NO_MAGNITUDES = Magnitudes(0, np.zeros(0, np.int64), np.zeros(0, np.int64))


@dataclass(frozen=True, eq=False)
class Distribution:
    knots: NDArray[np.float64]
    """The quantiles at `histogram.KNOT_LEVELS`; NaN where there are no finite elements."""
    bins: Bins
    magnitudes: Magnitudes
    estimated: bool
    """Whether the bulk's counts come from a sample, or everything from a stock log's bins."""


def bins_on(grid: Grid, counts: NDArray[np.int64], low: float, high: float) -> Bins:
    """The occupied stretch of a grid, ending at the extremes `low` and `high`."""
    occupied = np.flatnonzero(counts)
    if not len(occupied):
        return NO_BINS
    first, last = int(occupied[0]), int(occupied[-1]) + 1
    edges = np.concatenate([[low], grid.edges(), [high]])[first : last + 1]
    edges[0] = low
    if high > edges[-2]:
        edges[-1] = high
    elif not edges[-2] < edges[-1] < np.inf:
        edges[-1] = np.nextafter(high, np.inf)
    start, stop = (min(max(i - first, 0), last - first) for i in (TAIL_BINS, TAIL_BINS + grid.bins))
    return Bins(edges, counts[first:last], (start, stop))


def magnitudes_of(counts: NDArray[np.int64]) -> Magnitudes:
    """The occupied stretch of a tally's magnitude bins."""
    negative, positive = counts[MAGNITUDE_BINS - 1 :: -1], counts[MAGNITUDE_BINS + 1 :]
    occupied = np.flatnonzero(negative + positive)
    if not len(occupied):
        return NO_MAGNITUDES
    span = slice(int(occupied[0]), int(occupied[-1]) + 1)
    return Magnitudes(LOWEST_EXPONENT + span.start, negative[span], positive[span])

"""The edges that a histogram counts against: linear bins with tails, and signed magnitudes."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BINS = 64

# Edges of the tail bins, as distances from the bulk in units of its width. The outermost bin
# runs on to the extreme value.
_TAIL = np.array([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 16, 256, 65536])
TAIL_BINS = len(_TAIL) + 1

# Magnitude bin i holds 2**(LOWEST_EXPONENT + i) <= |x| < twice that. The range is float32's, and
# the first and last bins also hold what lies beyond it.
LOWEST_EXPONENT = -149
MAGNITUDE_BINS = 277
_POWERS = np.ldexp(1.0, np.arange(LOWEST_EXPONENT + 1, LOWEST_EXPONENT + MAGNITUDE_BINS))


class Grid(NamedTuple):
    """`bins` equal bins of width 2**exponent from `first` widths above zero, with tails beyond.

    Powers of two keep the edges steady from one snapshot to the next, and keep integers and
    16-bit floats from falling into the bins unevenly.
    """

    first: int
    exponent: int
    bins: int

    @classmethod
    def spanning(cls, low: float, high: float) -> Grid:
        size = max(abs(low), abs(high))
        half = high / 2 - low / 2 or (size or 1.0) / 2**21
        exponent = math.frexp(max(half / (MAX_BINS / 2 - 1), size / 2**48, 1e-320))[1]
        first = math.floor(math.ldexp(low, -exponent))
        return cls(first, exponent, math.floor(math.ldexp(high, -exponent)) - first + 1)

    def edges(self) -> NDArray[np.float64]:
        """The edges between bins. A bin includes its lower edge."""
        edges = _unit_edges(self.bins) + float(self.first)
        if self.exponent < 900:
            np.ldexp(edges, self.exponent, out=edges)
        else:
            with np.errstate(over="ignore"):
                np.ldexp(edges, self.exponent, out=edges)
        return edges


@functools.cache
def _unit_edges(bins: int) -> NDArray[np.float64]:
    tail = _TAIL * bins
    return np.concatenate([-tail[::-1], np.arange(bins + 1.0), tail + bins])


def bulk_range(ordered: NDArray[Any]) -> tuple[float, float]:
    """Where nearly all of a sorted, finite sample lies, so that outliers fall outside."""
    n = len(ordered)
    if n == 0:
        return 0.0, 0.0
    trim = max(n // 200, 1) if n >= 16 else 0
    least, most = float(ordered[0]), float(ordered[-1])
    low, high = float(ordered[trim]), float(ordered[n - 1 - trim])
    if low == high and least < most:
        rest = bulk_range(ordered[ordered != ordered[trim]])
        return min(low, rest[0]), max(high, rest[1])
    margin = (high / 2 - low / 2) / 2
    return max(least, low - margin), min(most, high + margin)


@functools.lru_cache(maxsize=1024)
def thresholds(grid: Grid, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The grid's edges in `dtype`, such that `x < threshold` says the same as `x < edge`.

    Tensors of one model have few distinct grids, so the array is kept and shared.
    """
    edges = grid.edges()
    if dtype == np.float64:
        return edges
    if -140 < grid.exponent < 100 and abs(grid.first) < 2**20:
        return edges.astype(dtype)
    with np.errstate(over="ignore"):
        rounded = edges.astype(dtype)
        return np.where(rounded < edges, np.nextafter(rounded, dtype.type(np.inf)), rounded)


def _landmarks(dtype: type[np.floating[Any]]) -> NDArray[Any]:
    kind, up = np.finfo(dtype), dtype(np.inf)
    powers = _POWERS.astype(dtype)
    around_zero = np.array([0, kind.smallest_subnormal], dtype)
    negative = np.nextafter(-powers[::-1], up)
    return np.concatenate([[-kind.max], negative, around_zero, powers, [up]], dtype=dtype)


# Thresholds that part sorted values into -Inf, negative magnitudes (largest first), zeros,
# positive magnitudes, and +Inf with NaN.
LANDMARKS = {np.dtype(dtype): _landmarks(dtype) for dtype in (np.float32, np.float64)}

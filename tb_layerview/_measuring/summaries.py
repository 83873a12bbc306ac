"""Tallies that were counted on different grids, brought onto one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import tally
from tb_layerview._core.grid import TAIL_BINS, Grid, bulk_range
from tb_layerview._core.tally import Tally


class Summary(NamedTuple):
    grid: Grid
    tally: Tally


def merged(summaries: Sequence[Summary]) -> Summary:
    grid = common_grid(summaries)
    return Summary(grid, tally.merge([on_grid(summary, grid) for summary in summaries]))


def common_grid(summaries: Sequence[Summary]) -> Grid:
    """A grid for all the values together: one of theirs if that suits, as its counts then stay exact."""
    if len({summary.grid for summary in summaries}) == 1:
        return summaries[0].grid
    whole = tally.merge([replace(summary.tally, below=np.zeros(1, np.int64)) for summary in summaries])
    if not whole.moments.n:
        return summaries[0].grid
    low, high = bulk_range(whole.sketch)
    planned = Grid.spanning(*((low, high) if low < high else (whole.moments.min, whole.moments.max)))
    weights: Counter[Grid] = Counter()
    for grid, own in summaries:
        if own.moments.min < own.moments.max and abs(grid.exponent - planned.exponent) <= 1:
            weights[grid] += own.moments.n
    trim = len(whole.sketch) // 200
    for grid, _ in weights.most_common():
        edges = grid.edges()
        if edges[TAIL_BINS - 1] <= whole.sketch[trim] and whole.sketch[-1 - trim] < edges[-TAIL_BINS]:
            return grid
    return planned


def fits(summary: Summary, grid: Grid) -> bool:
    """Whether its own counts say how many of its values lie in each bin of `grid`."""
    return summary.grid == grid or np.array_equal(*_bounds(summary, grid))


def on_grid(summary: Summary, grid: Grid) -> Tally:
    """Where it does not fit, its sketch shares out the values of each of its own bins."""
    own = summary.tally
    if summary.grid == grid:
        return own
    least, most = _bounds(summary, grid)
    shares = own.sketch.astype(np.float64).searchsorted(grid.edges()) / max(len(own.sketch), 1)
    below = np.clip(np.rint(shares * own.moments.n).astype(np.int64), least, most)
    return replace(own, below=below, estimated=own.estimated or not np.array_equal(least, most))


def _bounds(summary: Summary, grid: Grid) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The fewest and the most values that can lie below each edge of `grid`."""
    n, low, high = summary.tally.moments[:3]
    edges, own = grid.edges(), summary.grid.edges()
    known = np.concatenate([[0], summary.tally.below, [n]])
    least, most = known[own.searchsorted(edges, "right")], known[own.searchsorted(edges) + 1]
    inside, outside = (edges > low) & (edges <= high), np.where(edges > high, n, 0)
    return np.where(inside, np.maximum(least, 1), outside), np.where(inside, np.minimum(most, n - 1), outside)

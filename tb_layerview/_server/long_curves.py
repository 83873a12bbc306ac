"""The whole of a long scalar. Its early buckets are kept, so that a refresh pays for the late ones alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tb_layerview._core import series
from tb_layerview._core.series import ScalarKey, Series
from tb_layerview._runs.cache import Cache
from tb_layerview._runs.log import RunLog
from tb_layerview._server import buckets, reduction
from tb_layerview._server.reduction import Average

_LATE_BUCKETS = 32
"""When this many have been added, they join the early ones."""


@dataclass(frozen=True, eq=False)
class Stretch:
    columns: reduction.Columns
    repeated: bool
    average: Average


_early: Cache[Stretch] = Cache(16 * 2**20)


def whole(log: RunLog, key: ScalarKey, window: tuple[int, int], limit: int, percent: int) -> Stretch | None:
    """None where the scalar is short, reaches beyond `window`, or may change other than by growing."""
    pieces = log.scalar_pieces(key, "current")
    if not any(_has_more_steps(piece, limit) for piece in pieces):
        return None
    first, last = min(int(p.steps[0]) for p in pieces), max(int(p.steps[-1]) for p in pieces)
    if first < window[0] or last > window[1]:
        return None
    width = buckets.width_for(first, last, limit)
    border = last - 1 - (last - 1) % (width * _LATE_BUCKETS)
    extent = log.scalar_extent(key, border)
    if not extent:
        return None
    early = _early.get(known := (extent, key, width, percent))
    if early is None:
        early = _stretch(_between(pieces, first, border), width, percent, reduction.NO_POINTS)
        _early.put(known, early, 2000 + sum(column.nbytes for column in early.columns.values()))
    late = _stretch(_between(pieces, border + 1, last), width, percent, early.average)
    columns = {name: np.concatenate([column, late.columns[name]]) for name, column in early.columns.items()}
    return Stretch(columns, early.repeated or late.repeated, late.average)


def _has_more_steps(points: Series, limit: int) -> bool:
    """From a sample, so it may say no in error."""
    return bool(np.count_nonzero(np.diff(points.steps[:: max(len(points) // (4 * limit), 1)])) >= limit)


def _between(pieces: Sequence[Series], first: int, last: int) -> Series:
    return series.concatenate(
        [
            series.select(p, slice(p.steps.searchsorted(first), p.steps.searchsorted(last, "right")))
            for p in pieces
        ]
    )


def _stretch(points: Series, width: int, percent: int, average: Average) -> Stretch:
    cut = buckets.of_width(points.steps, width)
    columns = reduction.reduce(points.steps, points.values, cut)
    if percent:
        smooth = reduction.smoothed(points.values, percent / 100, average)
        columns["smooth"] = smooth[cut.lasts]
        if len(finite := np.flatnonzero(np.isfinite(points.values))):
            average = Average(float(smooth[finite[-1]]), average.points + len(finite))
    return Stretch(columns, reduction.repeats(points.steps), average)

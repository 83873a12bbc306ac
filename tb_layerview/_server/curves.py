"""Scalars for the Metrics view."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import series
from tb_layerview._core.series import VIEWS, ScalarKey, Series
from tb_layerview._runs.cache import Cache
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.snapshots import EVERY_STEP
from tb_layerview._server import buckets
from tb_layerview._server.frames import Frame
from tb_layerview._server.query import Query

MAX_BUCKETS = 1024
_CLOCK_POINTS = 512
_LATE_BUCKETS = 32
"""When this many have been added to a long curve, they join the early ones."""

Average = tuple[float, int]
"""Where smoothing stands, and after how many finite points."""


class Stretch(NamedTuple):
    columns: buckets.Columns
    repeated: bool
    average: Average


_early: Cache[Stretch] = Cache(16 * 2**20)
_smooth: Cache[NDArray[np.float64]] = Cache(64 * 2**20)


def scalars(query: Query) -> Frame:
    """One scalar in buckets that keep their extremes. `repeated` says that steps have several points.

    `smoothing` is a weight in percent. It adds the column `smooth`: the average at each bucket's last step.
    """
    key = ScalarKey(query.text("name"), query.text("split", "train"), query.choice("view", VIEWS))
    superseded, percent = query.flag("superseded"), query.integer("smoothing", 0, 0, 99)
    if not superseded and (long := long_curve(query.log, key, query.window, _limit(query), percent)):
        return Frame({"repeated": long.repeated}, long.columns)
    points = query.log.scalars(key, "superseded" if superseded else "current")
    columns = reduce(points.steps, points.values, query.window, _limit(query))
    if percent and not superseded:
        make = functools.partial(smoothed, points.values, percent / 100)
        smooth = _smooth.get_or_make((query.log.revision, key, percent), make, lambda values: values.nbytes)
        columns["smooth"] = smooth[points.steps.searchsorted(columns["last"], "right") - 1]
    return Frame({"repeated": _repeats(points.steps)}, columns)


def batches(query: Query) -> Frame:
    """The batches, numbered from 1, of the pass nearest to `step`."""
    points = query.log.scalars(ScalarKey(query.text("name"), query.text("split"), "batch"))
    if not len(points):
        return Frame()
    step = points.steps[np.abs(points.steps - query.integer("step")).argmin()]
    values = points.values[points.steps == step]
    return Frame({"step": step}, reduce(np.arange(1, len(values) + 1), values, EVERY_STEP, _limit(query)))


def clock(query: Query) -> Frame:
    """The seconds since the run's first point, at some of its steps."""
    log = query.log
    longest = max(
        (log.scalars(key) for key in log.scalar_keys),
        key=lambda s: np.count_nonzero(np.diff(s.steps)),
        default=None,
    )
    if not longest:
        return Frame(columns={"steps": np.empty(0), "seconds": np.empty(0)})
    kept = np.union1d([0], buckets.split(longest.steps, EVERY_STEP, _CLOCK_POINTS).lasts)
    # A point may have been written long after its step, as the evaluation of a restored model is.
    times = np.minimum.accumulate(longest.wall_times[kept][::-1])[::-1]
    return Frame(columns={"steps": longest.steps[kept], "seconds": times - times[0]})


def reduce(
    steps: NDArray[np.int64], values: NDArray[np.float64], window: tuple[int, int], limit: int
) -> buckets.Columns:
    return buckets.reduce(steps, values, buckets.split(steps, window, limit))


def _limit(query: Query) -> int:
    return query.integer("buckets", MAX_BUCKETS, 1, MAX_BUCKETS)


def long_curve(
    log: RunLog, key: ScalarKey, window: tuple[int, int], limit: int, percent: int
) -> Stretch | None:
    """The whole of a scalar. Its early buckets are kept, so that a refresh pays for the late ones alone.

    None where it is short, reaches beyond `window`, or may change other than by growing.
    """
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
        early = _stretch(_between(pieces, first, border), width, percent)
        _early.put(known, early, 2000 + sum(column.nbytes for column in early.columns.values()))
    late = _stretch(_between(pieces, border + 1, last), width, percent, early.average)
    columns = {name: np.concatenate([column, late.columns[name]]) for name, column in early.columns.items()}
    return Stretch(columns, early.repeated or late.repeated, late.average)


def _has_more_steps(points: Series, limit: int) -> bool:
    """From a sample, so it may say no in error."""
    return bool(np.count_nonzero(np.diff(points.steps[:: max(len(points) // (4 * limit), 1)])) >= limit)


def _between(pieces: Sequence[Series], first: int, last: int) -> Series:
    spans = ((p, slice(p.steps.searchsorted(first), p.steps.searchsorted(last, "right"))) for p in pieces)
    return series.concatenate([series.select(piece, span) for piece, span in spans])


def _stretch(points: Series, width: int, percent: int, average: Average = (0.0, 0)) -> Stretch:
    cut = buckets.of_width(points.steps, width)
    columns = buckets.reduce(points.steps, points.values, cut)
    if percent:
        smooth = smoothed(points.values, percent / 100, average)
        columns["smooth"] = smooth[cut.lasts]
        if len(finite := np.flatnonzero(np.isfinite(points.values))):
            average = float(smooth[finite[-1]]), average[1] + len(finite)
    return Stretch(columns, _repeats(points.steps), average)


def _repeats(steps: NDArray[np.int64]) -> bool:
    return bool(np.any(steps[1:] == steps[:-1]))


def smoothed(values: NDArray[np.float64], weight: float, before: Average = (0.0, 0)) -> NDArray[np.float64]:
    """An exponential moving average that starts unbiased and passes over what is not finite."""
    finite, (mean, points) = np.isfinite(values), before
    sums, shift = values[finite], 1
    with np.errstate(over="ignore", invalid="ignore"):
        sums[:1] += weight * mean * (1 - weight**points) / (1 - weight)
        # After each pass a sum covers twice as many of the points before it.
        while shift < len(sums) and weight**shift > 0:
            sums[shift:] += weight**shift * sums[:-shift]
            shift *= 2
        result = np.full(len(values), np.nan)
        result[finite] = sums * (1 - weight) / (1 - weight ** (points + np.arange(1.0, len(sums) + 1)))
    return result

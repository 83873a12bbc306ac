"""Scalars for the Metrics view."""

from __future__ import annotations

import threading

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from tb_layerview._core.limits import MAX_STEP
from tb_layerview._core.series import VIEWS, ScalarKey
from tb_layerview._runs.log import RunLog
from tb_layerview._server import buckets, long_curves, reduction
from tb_layerview._server.frames import Frame
from tb_layerview._server.query import Query

MAX_BUCKETS = 1024
_EVERYTHING = (-MAX_STEP, MAX_STEP)
_CLOCK_POINTS = 512


def scalars(query: Query) -> Frame:
    """One scalar in buckets that keep their extremes. `repeated` says that steps have several points.

    `smoothing` is a weight in percent. It adds the column `smooth`: the average at each bucket's last step.
    """
    key = ScalarKey(query.text("name"), query.text("split", "train"), query.choice("view", VIEWS))
    superseded, percent = query.flag("superseded"), query.integer("smoothing", 0, 0, 99)
    if not superseded and (whole := long_curves.whole(query.log, key, query.window, _limit(query), percent)):
        return Frame({"repeated": whole.repeated}, whole.columns)
    points = query.log.scalars(key, "superseded" if superseded else "current")
    columns = reduce(points.steps, points.values, query.window, _limit(query))
    if percent and not superseded:
        lasts = points.steps.searchsorted(columns["last"], "right") - 1
        columns["smooth"] = _smoothed(query.log, key, percent)[lasts]
    return Frame({"repeated": reduction.repeats(points.steps)}, columns)


def batches(query: Query) -> Frame:
    """The batches, numbered from 1, of the pass nearest to `step`."""
    points = query.log.scalars(ScalarKey(query.text("name"), query.text("split"), "batch"))
    if not len(points):
        return Frame()
    step = points.steps[np.abs(points.steps - query.integer("step")).argmin()]
    values = points.values[points.steps == step]
    return Frame({"step": step}, reduce(np.arange(1, len(values) + 1), values, _EVERYTHING, _limit(query)))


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
    kept = np.union1d([0], buckets.split(longest.steps, _EVERYTHING, _CLOCK_POINTS).lasts)
    # A point may have been written long after its step, as the evaluation of a restored model is.
    times = np.minimum.accumulate(longest.wall_times[kept][::-1])[::-1]
    return Frame(columns={"steps": longest.steps[kept], "seconds": times - times[0]})


@cached(
    LRUCache(64 * 2**20, lambda values: values.nbytes),
    key=lambda log, key, percent: (log.revision, key, percent),
    lock=threading.Lock(),
)
def _smoothed(log: RunLog, key: ScalarKey, percent: int) -> NDArray[np.float64]:
    return reduction.smoothed(log.scalars(key).values, percent / 100)


def reduce(
    steps: NDArray[np.int64], values: NDArray[np.float64], window: tuple[int, int], limit: int
) -> reduction.Columns:
    return reduction.reduce(steps, values, buckets.split(steps, window, limit))


def _limit(query: Query) -> int:
    return query.integer("buckets", MAX_BUCKETS, 1, MAX_BUCKETS)

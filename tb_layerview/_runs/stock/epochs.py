"""The step at which each epoch ended, for logs that number some series by epoch and some by batch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import series
from tb_layerview._core.series import Series
from tb_layerview._runs.stock.directory import Track, scalar_track

Steps = NDArray[np.int64]

_SHORTEST = 3
"""The fewest batches that are taken for an epoch where no tag says so."""


class Ends(NamedTuple):
    epochs: Steps
    steps: Steps
    exact: bool

    def step_of(self, epochs: Steps) -> Steps:
        """Epochs that were sampled away, or are still being written, lie in line with the others."""
        known, steps = np.append(-1, self.epochs), np.append(0, self.steps)
        length = (steps[-1] - steps[-2]) / (known[-1] - known[-2])
        placed = np.interp(epochs, known, steps) + np.maximum(epochs - known[-1], 0) * length
        result: Steps = np.rint(placed).astype(np.int64)
        return result


def find_ends(epochs: Series, batches: Series | None, evaluations: Series | None) -> Ends | None:
    """Wall times tell which batch points and which evaluation came before each epoch's point.

    `evaluations` have the optimizer's iteration count as their step. None where the log does not tell.
    """
    if epochs.steps[0] < 0:
        return None
    counted = _by_evaluations(epochs, evaluations) if evaluations else None
    if not batches:
        return counted
    before = _written_before(batches, epochs)
    least, most = np.append(0, batches.steps)[before], np.append(batches.steps - 1, 2**53)[before]
    if counted and np.all((least <= counted.steps) & (counted.steps <= most)):
        return counted
    dense = len(batches) > 1 and bool(np.all(np.diff(batches.steps) == 1))
    # Epochs of one length, counted from 0 or from an `initial_epoch`.
    for finished in (epochs.steps + 1, epochs.steps - epochs.steps[0] + 1):
        shortest, longest = int((-(-least // finished)).max()), int((most // finished).min())
        if 0 < shortest <= longest:
            return Ends(epochs.steps, shortest * finished, dense or shortest == longest)
    return Ends(epochs.steps, least, dense) if np.all(np.diff(least) > 0) else counted


def find_hidden_ends(points: Series, batches: Series) -> Ends | None:
    """For a tag that does not say what it counts: None unless that is something far longer than a batch."""
    if len(points) < 2 or len(batches) < 2 * len(points) or _SHORTEST * points.steps[-1] > batches.steps[-1]:
        return None
    # Between the batches that TensorBoard's sampling has left, steps are taken to come evenly.
    times = np.maximum.accumulate(batches.wall_times)
    placed = np.interp(points.wall_times, times, batches.steps).astype(np.int64)
    lengths = np.diff(placed) / np.diff(points.steps)
    is_sound = points.steps[0] >= 0 and lengths.min() > 0 and np.median(lengths) >= _SHORTEST
    return Ends(points.steps, placed, False) if is_sound else None


def _written_before(points: Series, epochs: Series) -> NDArray[np.intp]:
    """How many of the points, for each epoch."""
    return np.maximum.accumulate(points.wall_times).searchsorted(epochs.wall_times, side="right")


def _by_evaluations(epochs: Series, evaluations: Series) -> Ends | None:
    # An `evaluate` before training has a count of zero, and ends no epoch.
    counts = np.append(0, evaluations.steps)[_written_before(evaluations, epochs)]
    fresh = np.diff(counts, prepend=0) > 0
    if not fresh.any():
        return None
    known, steps = np.append(-1, epochs.steps[fresh]), np.append(0, counts[fresh])
    placed = Ends(known[1:], steps[1:], True).step_of(epochs.steps)
    even = len(set((np.diff(steps) / np.diff(known)).tolist())) == 1
    return Ends(epochs.steps, placed, bool(fresh.all() or even)) if np.all(np.diff(placed) > 0) else None


class Fits(NamedTuple):
    """Keras counts batches from 1 in every `fit`, even in one that goes on with `initial_epoch`."""

    began: NDArray[np.float64]
    """A wall time before each fit's first batch."""
    offsets: NDArray[np.int64]
    """The batches before each; -1 for one that a later fit has replaced."""

    def shifted(self, track: Track) -> Track:
        points = track.written or track.points
        offsets = self.offsets[self.began.searchsorted(points.wall_times, side="right") - 1]
        points = series.select(replace(points, steps=points.steps + offsets), offsets >= 0)
        return scalar_track(track.version, points)


def find_fits(batches: Track, numbered: Series) -> Fits | None:
    """`numbered` has a point for each epoch. None unless a fit went on from an earlier one."""
    if numbered.steps[0] < 0:
        return None
    points = batches.written or batches.points
    starts = [0, *(np.flatnonzero(np.diff(points.steps) <= 0) + 1).tolist()]
    times = points.wall_times
    began = [-np.inf, *((times[i - 1] + times[i]) / 2 for i in starts[1:])]
    # The fast loader erases the batches of earlier fits, and leaves their epochs.
    has_earlier = numbered.wall_times[0] < times[0]
    known: Ends | None = None
    offsets = []
    for start, stop, until in zip(starts, [*starts[1:], None], [*began[1:], np.inf], strict=True):
        own = series.select(numbered, (numbered.wall_times >= times[start]) & (numbered.wall_times < until))
        ends = _own_ends(own, series.select(points, slice(start, stop))) if len(own) else None
        if ends is None:
            offsets.append(-1 if stop else int(known.steps[-1]) if known else 0)
            continue
        offsets.append(_offset(ends, known) if known or has_earlier else 0)
        known = ends._replace(steps=ends.steps + offsets[-1])
    return Fits(np.array(began), np.array(offsets)) if max(offsets) > 0 else None


def _own_ends(numbered: Series, batches: Series) -> Ends:
    """Keras writes an epoch only after a batch that it has written, though TensorBoard may drop that one."""
    seen = np.append(0, batches.steps)[_written_before(batches, numbered)]
    even = find_ends(numbered, batches, None)
    is_near = even and even.steps[-1] - seen[-1] < np.diff(batches.steps, prepend=0).max()
    return even if even and is_near else Ends(numbered.steps, seen, False)


def _offset(own: Ends, known: Ends | None) -> int:
    first, step = int(own.epochs[0]), int(own.steps[0])
    if known:
        follows = first - 1 <= known.epochs[-1]
        return max(int(known.step_of(np.array([first - follows]))[0]) - (0 if follows else step), 0)
    length = (own.steps[1] - step) // (own.epochs[1] - first) if len(own.steps) > 1 else step
    return max(int(length) * (first + 1) - step, 0)

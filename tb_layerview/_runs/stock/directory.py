"""Follows one directory of a stock log. Of its histograms only the statistics stay in memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import limits, series
from tb_layerview._core.marks import Note
from tb_layerview._core.series import Series
from tb_layerview._events import stock
from tb_layerview._events.stock import Point
from tb_layerview._runs.source import StockSource
from tb_layerview._runs.stock import buckets


@dataclass(frozen=True, eq=False)
class Track:
    """One tag's points in step order."""

    version: Hashable
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    values: NDArray[np.float64]
    """A number for each point of a scalar; a row of `buckets.COLUMNS` for each histogram."""
    rewound: bool
    """Whether its step went back, which replaced the points from there on."""
    crowded: bool
    """Whether several points in a row have one step."""
    written: Series | None = None
    """Of a scalar whose step went back: all its points, in the order written."""

    @property
    def points(self) -> Series:
        return Series(self.steps, self.values, self.wall_times)


@dataclass(frozen=True, eq=False)
class Directory:
    path: str
    scalars: dict[str, Track]
    histograms: dict[str, Track]
    keras_model: bytes | None = None
    notes: tuple[Note, ...] = ()


def refresh(known: Directory, source: StockSource) -> Directory:
    """Reads the tags that have changed. Without any, returns the same object."""
    scalars = _tracks(known.path, stock.SCALARS, known.scalars, source)
    histograms = _tracks(known.path, stock.HISTOGRAMS, known.histograms, source)
    notes = tuple(source.notes(known.path))
    if (scalars, histograms, notes) == (known.scalars, known.histograms, known.notes):
        return known
    model = known.keras_model or (source.keras_model(known.path) if histograms else None)
    return replace(known, scalars=scalars, histograms=histograms, keras_model=model, notes=notes)


def _tracks(directory: str, plugin: str, known: dict[str, Track], source: StockSource) -> dict[str, Track]:
    listing = source.tags(directory, plugin)
    stale = [tag for tag, version in listing.items() if tag not in known or known[tag].version != version]
    fresh = {
        tag: _track(plugin, listing[tag], points) for tag, points in source.read(directory, plugin, stale)
    }
    return {tag: track for tag in listing if (track := fresh.get(tag) or known.get(tag))}


def scalar_track(version: Hashable, written: Series) -> Track:
    rises, kept = np.diff(written.steps), series.select(written, _standing(written.steps))
    rewound, crowded = bool((rises < 0).any()), bool((rises == 0).any())
    return Track(
        version, kept.steps, kept.wall_times, kept.values, rewound, crowded, written if rewound else None
    )


def _track(plugin: str, version: Hashable, points: Sequence[Point]) -> Track:
    points = [point for point in points if abs(point.step) <= limits.MAX_STEP]
    steps = np.array([point.step for point in points], np.int64)
    times = np.array([point.wall_time for point in points], np.float64)
    if plugin == stock.SCALARS:
        return scalar_track(version, Series(steps, np.array([p.value for p in points], np.float64), times))
    rises, kept = np.diff(steps), _standing(steps)
    kept[:-1] &= rises != 0
    values = buckets.statistics([points[i].value for i in np.flatnonzero(kept)])
    return Track(version, steps[kept], times[kept], values, bool((rises < 0).any()), bool((rises == 0).any()))


def _standing(steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """As in TensorBoard's fast loader, a step that goes back replaces all from that step on."""
    restarts = np.append(np.where(np.diff(steps) < 0, steps[1:], limits.MAX_STEP + 1), limits.MAX_STEP + 1)
    return steps < np.minimum.accumulate(restarts[::-1])[::-1][: len(steps)]

"""Follows one directory of a stock log. Of its histograms only the statistics stay in memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import limits
from tb_layerview._core.marks import Note
from tb_layerview._events import stock
from tb_layerview._events.stock import Point
from tb_layerview._runs.stock import buckets
from tb_layerview._runs.stock.source import StockSource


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
    # Loaders list tags in no fixed order.
    listing = dict(sorted(source.tags(directory, plugin).items()))
    stale = [tag for tag, version in listing.items() if tag not in known or known[tag].version != version]
    fresh = {
        tag: _track(plugin, listing[tag], points) for tag, points in source.read(directory, plugin, stale)
    }
    return {tag: track for tag in listing if (track := fresh.get(tag) or known.get(tag))}


def _track(plugin: str, version: Hashable, points: Sequence[Point]) -> Track:
    points = [point for point in points if abs(point.step) <= limits.MAX_STEP]
    steps = np.array([point.step for point in points], np.int64)
    rises = np.diff(steps)
    # As in TensorBoard's fast loader, a step that goes back replaces all from that step on.
    restarts = np.append(np.where(rises < 0, steps[1:], limits.MAX_STEP + 1), limits.MAX_STEP + 1)
    kept = steps < np.minimum.accumulate(restarts[::-1])[::-1][: len(steps)]
    if plugin == stock.HISTOGRAMS:
        kept[:-1] &= rises != 0
    chosen = [points[i] for i in np.flatnonzero(kept)]
    values = [point.value for point in chosen]
    return Track(
        version,
        steps[kept],
        np.array([point.wall_time for point in chosen], np.float64),
        buckets.statistics(values) if plugin == stock.HISTOGRAMS else np.array(values, np.float64),
        bool((rises < 0).any()),
        bool((rises == 0).any()),
    )

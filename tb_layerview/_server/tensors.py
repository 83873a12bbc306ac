"""One tensor's distributions for the Sections view. With `log`, values are log2 of magnitudes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.distribution import NO_BINS, Bins, Distribution
from tb_layerview._core.histogram import KNOT_LEVELS, interpolate
from tb_layerview._core.kinds import KINDS
from tb_layerview._core.series import SeriesKey
from tb_layerview._core.table import COLUMNS, Table
from tb_layerview._server import buckets
from tb_layerview._server.frames import Column, Frame
from tb_layerview._server.query import Query

_LEVELS = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
_MAX_BINS = 96
_OCTAVES = 6
"""How far below its smallest edge the magnitudes of a stock log are followed."""


def bands(query: Query) -> Frame:
    """Quantiles of the last snapshot of each bucket, with the extremes and NaN of all its snapshots."""
    key, rows = _series(query)
    cut = _thinned(query, rows, query.integer("buckets", 96, 1, 512))
    rows = rows.select(cut.span)
    shown = rows.select(cut.lasts)
    found = query.log.distributions({key: shown})[key]
    low, high = np.fmin.reduceat(rows["min"], cut.starts), np.fmax.reduceat(rows["max"], cut.starts)
    if query.flag("log"):
        table = np.array([_quantiles(magnitude_bins(d)) for d in found]).reshape(-1, len(_LEVELS) + 1)
        with np.errstate(divide="ignore"):
            high = np.log2(np.fmax(np.abs(low), np.abs(high)))
        low, quantiles = table[:, 0], np.minimum(table[:, 1:], high[:, None])
    else:
        lost = np.full(len(KNOT_LEVELS), np.nan)
        knots = np.array([d.knots if d else lost for d in found]).reshape(-1, len(KNOT_LEVELS))
        quantiles = interpolate(knots, _LEVELS)
    columns = {f"q{round(level * 100):02}": quantiles[:, i] for i, level in enumerate(_LEVELS)}
    troubled = np.add.reduceat(rows["nonfinite"] > 0, cut.starts, dtype=np.int64)
    return _frame(shown, found, {**columns, "low": low, "high": high, "troubled": troubled})


def ridges(query: Query) -> Frame:
    """The bins of evenly spread snapshots within the window."""
    key, rows = _series(query)
    first, last = query.window
    rows = rows.select((rows.steps >= first) & (rows.steps <= last))
    cut = _thinned(query, rows, query.integer("buckets", 16, 1, 64))
    return _binned(query, key, rows.select(cut.lasts), {})


def histogram(query: Query) -> Frame:
    """The bins of the first snapshot and of the one nearest to `step`, with the steps beside each."""
    key, rows = _series(query)
    if not len(rows):
        return Frame()
    chosen = np.unique([0, _at_cursor(query, rows)])
    neighbours = rows.steps.take(chosen[:, None] + [-1, 1], mode="clip")
    return _binned(query, key, rows.select(chosen), {"neighbours": neighbours})


def magnitude_bins(distribution: Distribution | None) -> Bins:
    """Counts of the elements that are not zero, by the log2 of their magnitude."""
    if distribution is None:
        return NO_BINS
    magnitudes = distribution.magnitudes
    counts, lowest = magnitudes.negative + magnitudes.positive, magnitudes.exponent
    if not len(counts) and distribution.estimated and np.ptp(distribution.knots) > 0:
        counts, lowest = _magnitudes_from(distribution.bins)
    return Bins(np.arange(len(counts) + 1.0) + lowest, counts, (0, len(counts))) if len(counts) else NO_BINS


def _magnitudes_from(bins: Bins) -> tuple[NDArray[np.int64], int]:
    """For a log that has only linear bins: as if each bin's elements were spread evenly over it."""
    sizes = np.abs(bins.edges[(bins.edges != 0) & np.isfinite(bins.edges)])
    if not len(sizes):
        return NO_BINS.counts, 0
    top = min(int(np.floor(np.log2(sizes.max()))) + 1, 1023)
    lowest = max(int(np.floor(np.log2(sizes.min()))) - _OCTAVES, top - 64)
    below, powers = np.concatenate([[0], np.cumsum(bins.counts)]), np.exp2(np.arange(lowest, top + 1.0))
    within = np.interp(powers, bins.edges, below) - np.interp(-powers, bins.edges, below)
    return np.diff(np.round(within)).astype(np.int64), lowest


def _series(query: Query) -> tuple[SeriesKey, Table]:
    key = SeriesKey(query.text("path"), query.choice("kind", KINDS), query.text("split", "train"))
    return key, query.log.superseded_rows(key) if query.flag("superseded") else query.log.rows(key)


def _at_cursor(query: Query, rows: Table) -> int:
    return int(np.abs(rows.steps - query.integer("step")).argmin())


def _thinned(query: Query, rows: Table, limit: int) -> buckets.Buckets:
    """The snapshot nearest to `step` is always shown, since the chart's caption speaks of it."""
    cut = buckets.split(rows.steps, query.window, limit)
    return cut.ending_at(_at_cursor(query, rows)) if len(rows) and "step" in query.given else cut


def _quantiles(bins: Bins) -> NDArray[np.float64]:
    """The lowest edge, then the quantiles at `_LEVELS`."""
    below = np.concatenate([[0], np.cumsum(bins.counts)])
    if not below[-1]:
        return np.full(len(_LEVELS) + 1, np.nan)
    return np.asarray(np.interp(np.append(0, _LEVELS) * below[-1], below, bins.edges), np.float64)


def _coarse(bins: Bins) -> Bins:
    """At most `_MAX_BINS` bins; stock logs can have hundreds."""
    stride = -(-len(bins.counts) // (_MAX_BINS - 2))
    if stride <= 1:
        return bins
    kept = np.union1d(np.arange(0, len(bins.counts), stride), [*bins.bulk, len(bins.counts)])
    start, stop = kept.searchsorted(bins.bulk).tolist()
    return Bins(bins.edges[kept], np.add.reduceat(bins.counts, kept[:-1]), (start, stop))


def _binned(query: Query, key: SeriesKey, rows: Table, more: dict[str, Column]) -> Frame:
    found = query.log.distributions({key: rows})[key]
    edges = np.full((len(rows), _MAX_BINS + 1), np.nan)
    counts, bulk = np.zeros((len(rows), _MAX_BINS)), np.full((len(rows), 2), np.nan)
    for i, distribution in enumerate(found):
        linear = distribution.bins if distribution else NO_BINS
        bins = _coarse(magnitude_bins(distribution) if query.flag("log") else linear)
        if n := len(bins.counts):
            edges[i, : n + 1], counts[i, :n], bulk[i] = bins.edges, bins.counts, bins.edges[list(bins.bulk)]
    return _frame(rows, found, {"edges": edges, "counts": counts, "bulk": bulk, **more})


def _frame(rows: Table, found: Sequence[Distribution | None], columns: dict[str, Column]) -> Frame:
    meta = {"estimated": any(d.estimated for d in found if d)}
    return Frame(meta, {"steps": rows.steps, **{name: rows[name] for name in COLUMNS}, **columns})

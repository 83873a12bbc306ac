"""Statistics rows kept compactly and sorted by series, in stretches that never change once made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.table import COLUMNS, Table, passing
from tb_layerview._events import payload

MOST_ROWS = 2**19
"""Stretches are merged up to this size, which bounds the work of any one addition."""


@dataclass(frozen=True, eq=False)
class SortedRows:
    """A series' rows lie together, in the order written. Those of one snapshot share an entry of `steps`."""

    series: NDArray[np.int64]
    """Rising, each once."""
    bounds: NDArray[np.int64]
    """Where the rows of each begin, and where the last end."""
    entries: NDArray[Any]
    """For each row, its place in the next three."""
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    origins: NDArray[np.int64]
    columns: Mapping[str, NDArray[Any]]
    """As integers or as float32, where that is exact."""
    _positive: dict[str, NDArray[np.int64]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def nbytes(self) -> int:
        arrays = [self.entries, self.steps, self.wall_times, self.origins, *self.columns.values()]
        return 2000 + 200 * len(self.series) + sum(array.nbytes for array in arrays)

    @cached_property
    def spans(self) -> dict[int, slice]:
        bounds = self.bounds.tolist()
        return dict(zip(self.series.tolist(), map(slice, bounds, bounds[1:]), strict=True))

    @cached_property
    def last_step(self) -> int:
        return int(self.steps.max())

    @cached_property
    def _ends(self) -> dict[int, NDArray[np.int64]]:
        return {self.last_step: self.bounds[1:] - 1}

    def last_sizes(self, cut: int) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The series that have a row up to the step `cut`, and the size in the last written of those rows."""
        cut = min(cut, self.last_step)
        if cut not in self._ends:
            current = np.where(self.steps[self.entries] <= cut, np.arange(len(self)), -1)
            self._ends[cut] = np.maximum.reduceat(current, self.bounds[:-1])
        ends = self._ends[cut]
        return self.series[ends >= 0], self.columns["size"][ends[ends >= 0]]

    def with_positive(self, column: str) -> NDArray[np.int64]:
        """The series that have a value above zero there."""
        if column not in self._positive:
            flags = self.columns[column] > 0 if column in self.columns else np.zeros(len(self), np.bool_)
            self._positive[column] = self.series[np.logical_or.reduceat(flags, self.bounds[:-1])]
        return self._positive[column]


def of_tables(tables: Sequence[Table]) -> SortedRows:
    """They must have a row between them."""
    tables = [table for table in tables if len(table)]
    shared = [_is_one_snapshot(table) for table in tables]
    kept = [slice(1) if one else slice(None) for one in shared]
    # A snapshot's rows after its first add no entry.
    rises = [
        np.arange(len(t)) == 0 if one else np.ones(len(t), np.bool_)
        for t, one in zip(tables, shared, strict=True)
    ]
    return _sorted(
        np.concatenate([table.series for table in tables]),
        np.cumsum(np.concatenate(rises)) - 1,
        [(t.steps[own], t.wall_times[own], t.origins[own]) for t, own in zip(tables, kept, strict=True)],
        [(table.columns, len(table)) for table in tables],
    )


def appended(stretches: tuple[SortedRows, ...], fresh: SortedRows) -> tuple[SortedRows, ...]:
    """Neighbours of like size are merged, so stretches stay few and each row is seldom moved."""
    while stretches and len(stretches[-1]) <= min(2 * len(fresh), MOST_ROWS - len(fresh)):
        stretches, both = stretches[:-1], (stretches[-1], fresh)
        fresh = _sorted(
            np.concatenate([each.series.repeat(np.diff(each.bounds)) for each in both]),
            np.concatenate([both[0].entries, fresh.entries.astype(np.int64) + len(both[0].steps)]),
            [(each.steps, each.wall_times, each.origins) for each in both],
            [(each.columns, len(each)) for each in both],
        )
    return (*stretches, fresh)


def _is_one_snapshot(table: Table) -> bool:
    return all((each == each[0]).all() for each in (table.origins, table.steps, table.wall_times))


def _sorted(
    series: NDArray[np.int64],
    entries: NDArray[Any],
    shared: Sequence[tuple[NDArray[Any], ...]],
    columns: Sequence[tuple[Mapping[str, NDArray[Any]], int]],
) -> SortedRows:
    # Narrow integers are sorted by counting.
    order = series.astype(np.min_scalar_type(series.max())).argsort(kind="stable")
    counts = np.bincount(series)
    present = np.flatnonzero(counts)
    steps, wall_times, origins = map(np.concatenate, zip(*shared, strict=True))

    def column(name: str) -> NDArray[Any]:
        with np.errstate(invalid="ignore"):  # A signalling NaN warns when it is cast.
            parts = [
                passing(own, name) if name in own else np.full(n, np.nan, np.float32) for own, n in columns
            ]
            joined: NDArray[Any] = np.concatenate(parts)
        return (payload.compact(joined) if joined.dtype == np.float64 else joined)[order]

    return SortedRows(
        present,
        np.append(0, np.cumsum(counts[present])),
        entries.astype(np.min_scalar_type(len(steps)))[order],
        steps,
        wall_times,
        origins,
        {name: column(name) for name in COLUMNS if any(name in own for own, _ in columns)},
    )

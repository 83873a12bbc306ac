"""Scalars' points as they arrive."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.series import ScalarKey, Series


class _Column:
    """Items are added behind those that were handed out, so those stay as they are without a copy."""

    def __init__(self, items: NDArray[Any]) -> None:
        self._room, self.length = items.copy(), len(items)

    def first(self, count: int) -> NDArray[Any]:
        """Read-only."""
        items = self._room[: min(count, self.length)]
        items.flags.writeable = False
        return items

    def extend(self, items: NDArray[Any]) -> None:
        start, self.length = self.length, self.length + len(items)
        if self.length > len(self._room):
            old, self._room = self._room, np.empty(self.length + self.length // 2, self._room.dtype)
            self._room[:start] = old[:start]
        self._room[start : self.length] = items

    def continued(self, count: int, items: NDArray[Any]) -> _Column:
        """A column that has `items` after this one's first `count`. It is this one where that can be."""
        present = self.first(count + len(items))[count:]
        if present.tobytes() != items[: len(present)].tobytes():
            return _Column(np.concatenate([self.first(count), items]))
        self.extend(items[len(present) :])
        return self


class _Scalar(NamedTuple):
    values: _Column
    steps: _Column
    wall_times: _Column
    """These two may be shared, and longer than `values`."""


class GrowingScalars:
    """Scalars that are logged together share their steps and times, which are two thirds of their bytes."""

    def __init__(self) -> None:
        self._scalars: dict[ScalarKey, _Scalar] = {}
        self._by_start: dict[tuple[bytes, bytes], _Scalar] = {}
        self.in_order: set[ScalarKey] = set()
        """Those in which no step is less than the one before it."""

    def points(self) -> dict[ScalarKey, Series]:
        return {
            key: Series(
                *(column.first(own.values.length) for column in (own.steps, own.values, own.wall_times))
            )
            for key, own in self._scalars.items()
        }

    def append(self, found: Mapping[ScalarKey, Series]) -> None:
        for key, points in found.items():
            values, steps, wall_times = self._scalars.get(key) or self._begin(key, points)
            count = values.length
            values.extend(points.values)
            steps = steps.continued(count, points.steps)
            wall_times = wall_times.continued(count, points.wall_times)
            self._scalars[key] = _Scalar(values, steps, wall_times)
            latest = steps.first(values.length)[max(count - 1, 0) :]
            if (latest[1:] < latest[:-1]).any():
                self.in_order.discard(key)

    def _begin(self, key: ScalarKey, points: Series) -> _Scalar:
        self.in_order.add(key)
        fresh = _Scalar(*(_Column(np.empty(0, dtype)) for dtype in (np.float64, np.int64, np.float64)))
        start = points.steps[:1].tobytes(), points.wall_times[:1].tobytes()
        return self._by_start.setdefault(start, fresh)._replace(values=fresh.values)

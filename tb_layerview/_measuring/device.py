"""Tallies a tensor on its accelerator, so that only counts and a sketch reach the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import tally
from tb_layerview._core.grid import LANDMARKS, Grid, thresholds
from tb_layerview._core.tally import Moments, Tally

CHUNK = 2**22
SMALL = 2**14
"""Up to this many elements, one copy to the host is cheaper than a dozen kernel launches."""


class Operations(Protocol):
    """A library's own operations on its one-dimensional tensors."""

    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any: ...
    def where(self, condition: Any, values: Any, otherwise: float) -> Any: ...
    def sort(self, values: Any) -> Any: ...
    def sum(self, values: Any) -> float: ...

    def rank(self, ordered: Any, edges: NDArray[Any]) -> NDArray[np.int64]:
        """How many values lie below each edge."""

    def take(self, values: Any, positions: NDArray[np.int64]) -> NDArray[np.float64]: ...


@dataclass(frozen=True, eq=False)
class DevicePiece:
    """Every intermediate has the chunk's shape, so a compiler sees few distinct shapes."""

    flat: Any
    size: int
    dtype: np.dtype[Any]
    """float32 or float64, whichever holds the values."""
    operations: Operations

    def take(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return self.operations.take(self.flat, positions)

    def tally(self, grid: Grid) -> Tally:
        return tally.merge(list(self._tallies(thresholds(grid, self.dtype))))

    def _tallies(self, edges: NDArray[Any]) -> Iterator[Tally]:
        ops = self.operations
        landmarks = LANDMARKS[self.dtype]
        for start in range(0, self.size, CHUNK):
            chunk = ops.cast(self.flat[start : start + CHUNK], self.dtype)
            finite = abs(chunk) < np.inf
            # Libraries differ in where they sort NaN, so all that is not finite becomes +Inf.
            ordered = ops.sort(ops.where(finite, chunk, np.inf))
            ranks = ops.rank(ordered, np.concatenate([landmarks, edges]))
            ranks, below = ranks[: len(landmarks)], ranks[len(landmarks) :]
            # Some devices flush subnormals to zero, which makes the landmarks next to zero equal.
            tiny = np.finfo(self.dtype).smallest_normal
            lower, upper = landmarks.searchsorted([-tiny, tiny])
            zero = len(landmarks) // 2
            if ranks[zero] == ranks[zero - 1]:
                ranks[lower + 1 : zero] = ranks[zero - 1]
                ranks[zero:upper] = ranks[upper]
            n = int(ranks[-1])
            moments, sketch = tally.NO_MOMENTS, np.empty(0)
            if n:
                wanted = np.concatenate([[0, n // 2, n - 1], np.resize(tally.sketch_ranks(n), tally.SKETCH)])
                picked = ops.take(ordered, wanted)
                moments, sketch = self._moments(chunk, finite, n, *picked[:3].tolist()), picked[3 : 3 + n]
            yield Tally(min(CHUNK, self.size - start), moments, below, np.diff(ranks), sketch)

    def _moments(self, chunk: Any, finite: Any, n: int, low: float, median: float, high: float) -> Moments:
        limits = np.finfo(self.dtype)
        scale = min(max(tally.scale_of(low, high), float(limits.smallest_normal) * 4), float(limits.max) / 8)
        scale = tally.scale_of(0.0, scale)
        offsets = self.operations.where(finite, chunk * (1 / scale) - median / scale, 0.0)
        total, squares = self.operations.sum(offsets), self.operations.sum(offsets * offsets)
        return tally.moments_about(n, low, high, median / scale, total, squares, scale)

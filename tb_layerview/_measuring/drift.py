"""How far each weight has moved from its first snapshot, estimated from a fixed sample."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.pieces import Piece, sample_positions

SAMPLE = 1024
"""Exact up to this many elements; beyond, within a few percent unless few elements move."""


class Span(NamedTuple):
    """Where a part starts among the `total` elements of a weight whose parts are laid in a row."""

    start: int
    total: int


def positions(span: Span, size: int) -> NDArray[np.int64]:
    """Which of a part's `size` elements are in the sample: the same every time."""
    chosen = sample_positions(span.total, SAMPLE)
    first, last = chosen.searchsorted([span.start, span.start + size])
    return chosen[first:last] - span.start


def sample(pieces: Sequence[Piece], span: Span) -> NDArray[np.float64]:
    """Of a part in host memory."""
    start, taken = span.start, [np.empty(0)]
    for piece in pieces:
        taken.append(piece.take(positions(Span(start, span.total), piece.size)))
        start += piece.size
    return np.concatenate(taken)


class Origins:
    def __init__(self, inherited: Mapping[str, NDArray[Any]]) -> None:
        self._samples = dict(inherited)
        self._fresh: dict[str, NDArray[Any]] = {}

    def distance(self, path: str, now: NDArray[np.float64], size: int) -> float:
        """The L2 distance of a weight of `size` elements, whose sample is `now`."""
        origin = self._samples.get(path)
        if origin is None or len(origin) != len(now):
            origin = self._samples[path] = self._fresh[path] = now
        with np.errstate(all="ignore"):
            moved = now - origin
            return math.sqrt(float(moved.dot(moved)) * size / max(len(now), 1))

    def take_fresh(self) -> dict[str, NDArray[Any]]:
        """The origins that are not yet stored."""
        fresh, self._fresh = self._fresh, {}
        return fresh

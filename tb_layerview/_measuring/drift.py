"""How far each weight has moved from its first snapshot, estimated from a fixed sample."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.pieces import Piece, sample_positions

SAMPLE = 1024
"""Exact up to this many elements; beyond, within a few percent unless few elements move."""


def positions(size: int) -> NDArray[np.int64]:
    return sample_positions(size, SAMPLE)


def sample(pieces: Sequence[Piece]) -> NDArray[np.float64]:
    """The same elements of a tensor every time."""
    if len(pieces) == 1:
        return pieces[0].take(positions(pieces[0].size))
    chosen, start, parts = positions(sum(piece.size for piece in pieces)), 0, [np.empty(0)]
    for piece in pieces:
        parts.append(piece.take(chosen[(chosen >= start) & (chosen < start + piece.size)] - start))
        start += piece.size
    return np.concatenate(parts)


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

"""The names of what is recorded, and values over steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.errors import ArgumentError

VIEWS = ("batch", "running", "epoch")


class ScalarKey(NamedTuple):
    name: str
    split: str
    view: str


class SeriesKey(NamedTuple):
    """Names the histograms of one tensor."""

    path: str
    kind: str
    split: str


@dataclass(frozen=True, eq=False)
class Series:
    """One number over steps. `wall_times` are seconds since the Unix epoch."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    wall_times: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)


def select(series: Series, index: NDArray[np.bool_] | NDArray[np.intp] | slice) -> Series:
    return Series(series.steps[index], series.values[index], series.wall_times[index])


def concatenate(parts: Sequence[Series]) -> Series:
    """All points in step order; points of one step keep the order they were written in."""
    if not parts:
        return Series(np.empty(0, np.int64), np.empty(0), np.empty(0))
    joined = Series(
        np.concatenate([part.steps for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.wall_times for part in parts]),
    )
    if np.all(joined.steps[1:] >= joined.steps[:-1]):
        return joined
    return select(joined, np.argsort(joined.steps, kind="stable"))


def check_choice(value: object, choices: Sequence[str], argument: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{argument} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value

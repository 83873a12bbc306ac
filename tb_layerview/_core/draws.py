"""A sampler's draws and statistics, and what is known of their convergence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TRACED_ELEMENTS = 128
TRACED_VALUES = 4_096
"""A draw's values over all chains, so that very many chains keep fewer elements each."""


class DrawKey(NamedTuple):
    name: str
    is_stat: bool = False
    """Whether it is a statistic of the sampler, such as "diverging", and no parameter."""


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of one parameter or statistic. Their steps count from 1, warm-up included."""

    steps: NDArray[np.int64]
    warmup: NDArray[np.bool_]
    values: NDArray[Any]
    """[chain, draw, element], of the flat positions in `elements`."""
    shape: tuple[int, ...]
    """Of one draw of one chain."""
    elements: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def chains(self) -> int:
        return len(self.values)

    def select(self, chosen: NDArray[np.bool_]) -> Draws:
        if chosen.all():
            return self
        return replace(
            self, steps=self.steps[chosen], warmup=self.warmup[chosen], values=self.values[:, chosen]
        )

    def sampled(self) -> Draws:
        """Without warm-up."""
        return self.select(~self.warmup)

    def fits(self, other: Draws) -> bool:
        alike = (self.chains, self.shape) == (other.chains, other.shape)
        return alike and np.array_equal(self.elements, other.elements)


def concatenate(blocks: Sequence[Draws]) -> Draws:
    """The blocks must fit each other."""
    return replace(
        blocks[-1],
        steps=np.concatenate([block.steps for block in blocks]),
        warmup=np.concatenate([block.warmup for block in blocks]),
        values=np.concatenate([block.values for block in blocks], axis=1),
    )


def traced_elements(size: int, chains: int) -> NDArray[np.int64]:
    """The flat positions whose draws are stored: all, or some from the first to the last."""
    count = min(size, TRACED_ELEMENTS, max(TRACED_VALUES // chains, 1))
    return np.linspace(0, size - 1, count).round().astype(np.int64)


def element_name(name: str, shape: tuple[int, ...], position: int) -> str:
    """As in "kernel[2, 0]"."""
    return f"{name}[{', '.join(map(str, np.unravel_index(position, shape)))}]" if shape else name


@dataclass(frozen=True)
class Convergence:
    """One parameter's diagnostics at `step`, each of the element for which it is worst."""

    name: str
    step: int
    draws: int
    """Logged draws of each chain, without warm-up."""
    r_hat: float
    ess_bulk: float
    ess_tail: float
    worst: tuple[int, ...]
    """The flat positions behind the three figures."""
    examined: int
    """How many of the elements they rest on."""
    thinning: int = 1
    """They rest on one in this many of the sampler's draws."""


@dataclass(frozen=True)
class Bfmi:
    """E-BFMI of each chain at `step`."""

    step: int
    draws: int
    values: tuple[float, ...]
    thinning: int = 1


Diagnosis = Convergence | Bfmi

"""What a compiled step costs beyond an unwatched one, as far as its own time tells."""

from __future__ import annotations

import functools
import timeit

import numpy as np

from tb_layerview._session.budget import CHECKS, SNAPSHOTS, Budget
from tb_layerview._training.step_report import Timing


def one_pass(elements: int) -> float:
    """The seconds that a CPU takes to read `elements` floats: an estimate for compiled checks."""
    return elements and elements * _seconds_an_element()


@functools.cache
def _seconds_an_element() -> float:
    values = np.ones(2**21, np.float32)
    return min(timeit.repeat(values.max, number=1, repeat=3)) / len(values)


class StepCost:
    def __init__(self, budget: Budget) -> None:
        self.first_compile = 0.0
        """Seconds, of the snapshot's function. It is not charged."""
        self._budget = budget
        self._usual: float | None = None

    def add(self, timing: Timing, *, snapshot: bool) -> None:
        if not snapshot and not timing.compiled:
            self._budget.spend(CHECKS, timing.checks)
            self._budget.estimated += timing.estimated
        if timing.seconds is None:
            return
        if timing.compiled and not (snapshot and self.first_compile):
            # An unwatched run compiles its plain step too.
            self._budget.set_aside(timing.seconds)
            self.first_compile += timing.seconds if snapshot else 0.0
        elif snapshot:
            usual = self._usual or (0.0 if timing.compiled else timing.seconds)
            self._budget.spend(SNAPSHOTS, max(timing.seconds - usual, 0.0))
        else:
            usual = self._usual or timing.seconds
            self._usual = min(0.9 * usual + 0.1 * timing.seconds, 2 * usual)

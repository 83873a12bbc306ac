"""When diagnostics are worked out again, so that their cost stays bounded as chains grow."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

FIRST_DRAWS = 20
GROWTH = 1.1
SHARE = 0.005
ALLOWANCE = 0.05
"""Seconds that may be spent before the share applies, so that a short run has a history too."""
_MOST_GROWTH = 2
"""Of the expected cost. Were it to grow with the chain, as the budget does, it might never be met."""


class Pace:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._began = clock()
        self._spent = 0.0
        self._cost = 0.0
        self._draws = 0

    def due(self, draws: int) -> bool:
        return draws >= max(FIRST_DRAWS, self._draws * GROWTH) and self.affordable(draws)

    def affordable(self, draws: int) -> bool:
        expected = self._cost * min(draws / max(self._draws, 1), _MOST_GROWTH)
        return self._spent + expected <= ALLOWANCE + SHARE * (self._clock() - self._began)

    @contextlib.contextmanager
    def working(self, draws: int) -> Iterator[None]:
        self._draws, began = draws, self._clock()
        try:
            yield
        finally:
            self._cost = self._clock() - began
            self._spent += self._cost

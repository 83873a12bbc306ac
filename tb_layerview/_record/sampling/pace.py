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


class Pace:
    def __init__(
        self, clock: Callable[[], float] = time.perf_counter, work: Callable[[], float] = time.thread_time
    ) -> None:
        self._clock, self._work = clock, work
        self._began = clock()
        self._spent = 0.0
        self._cost = 0.0
        self._draws = 0

    def due(self, draws: int) -> bool:
        return draws >= max(FIRST_DRAWS, self._draws * GROWTH) and self.affordable()

    def affordable(self) -> bool:
        return self._spent + self._cost <= ALLOWANCE + SHARE * (self._clock() - self._began)

    @contextlib.contextmanager
    def working(self, draws: int) -> Iterator[None]:
        self._draws, began = draws, self._work()
        try:
            yield
        finally:
            self._cost = self._work() - began
            self._spent += self._cost

"""The seconds that the checks inside a step take."""

from __future__ import annotations

import time


class CheckCost:
    def __init__(self) -> None:
        self.compiled = False
        self._timed = self._since = 0.0

    def __enter__(self) -> None:
        self._since = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._timed += time.perf_counter() - self._since

    def take(self) -> float | None:
        """Of the step that has just been run. Compiled checks cannot be timed."""
        timed, self._timed = self._timed, 0.0
        return None if self.compiled else timed

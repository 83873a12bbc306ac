"""Decides which steps get a snapshot."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from tb_layerview._core.locks import ProcessLock
from tb_layerview._session.budget import SNAPSHOTS, Budget
from tb_layerview._session.frequency import Frequency

_SNAPSHOTS_A_DOUBLING = 128
"""With this many between step n and step 2n, a million steps have about 1,800."""


class Schedule:
    def __init__(
        self, frequency: Frequency, overhead: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.frequency = frequency
        self.budget = Budget(overhead, clock)
        self.agree: Callable[[int, bool], bool] = lambda step, own: own
        """Turns this process's decision on a step into that of all workers, whose clocks differ."""
        self._clock = clock
        self._lock = ProcessLock()
        self._due: set[int] = set()
        self._latest: int | None = None
        self._first_step = 0
        self._last_time = -math.inf
        self._spent_before = 0.0
        self._cost = math.inf
        self._postponed = False
        self._offset = 0
        """Of the run's steps from the count that decisions are made by."""

    def due(self, step: int, first: int | None = None, *, compiling: float = 0.0) -> bool:
        """Whether to take a snapshot at `step`; always the same answer for the same step.

        A loop that runs the steps from `first` to `step` as one asks for all of them at once.
        `compiling` is the seconds of a compile that a snapshot would need at this step, and not at others.
        """
        first, step = (step if first is None else first) - self._offset, step - self._offset
        unit, every = self.frequency
        with self._lock:
            self.budget.begin()
            if unit == "steps":
                return step in self._due or _reaches_multiple(first, step, int(every))
            if unit in ("auto", "seconds") and (self._latest is None or step > self._latest):
                own = self._decide_auto(first, step, compiling) if unit == "auto" else self._decide_timed()
                self._latest = step
                if self.agree(step, own):
                    self._due.add(step)
            return step in self._due

    def grant(self, step: int) -> None:
        """Makes `due` true for a step whose snapshot has another cause, and is not charged."""
        with self._lock:
            if step - self._offset not in self._due:
                self._due.add(step - self._offset)
                self._begin_snapshot()
            self.budget.exempt = True

    def move(self, by: int, count_anew: bool) -> None:
        """The run's steps are renumbered. Unless it is to `count_anew`, the same updates stay due."""
        with self._lock:
            if count_anew:
                self._due, self._first_step = {step + by for step in self._due}, self._first_step + by
                self._latest = None if self._latest is None else self._latest + by
            else:
                self._offset += by

    def due_after_epoch(self, epoch: int) -> bool:
        """`epoch` is 0-based."""
        return self.frequency.unit == "epochs" and (epoch + 1) % self.frequency.every == 0

    def timed(self) -> contextlib.AbstractContextManager[None]:
        """Counts the block's time as a snapshot's."""
        return self.budget.spending(SNAPSHOTS)

    def _decide_timed(self) -> bool:
        if self._clock() - self._last_time < self.frequency.every:
            return False
        self._last_time = self._clock()
        return True

    def _decide_auto(self, first: int, step: int, compiling: float) -> bool:
        if self._latest is None:
            self._first_step = first
        if step in self._due:
            return True
        budget = self.budget
        budget.exempt = self._latest is None or step <= 1
        if not budget.exempt:
            # The lower of the last two, so that one slow snapshot does not thin out all that follow.
            cost = min(budget.snapshot_seconds - self._spent_before, self._cost)
            doubles = max(first - 1, 0).bit_length() < step.bit_length()
            if not (doubles or self._postponed or _reaches_multiple(first, step, self._stride(step, cost))):
                return False
            fits = budget.take(cost + compiling, may_borrow=doubles and not compiling)
            self._postponed = not fits and compiling > 0
            if not fits:
                return False
        self._begin_snapshot()
        return True

    def _stride(self, step: int, cost: float) -> int:
        budget = self.budget
        step_time = max(budget.elapsed - budget.snapshot_seconds, 1e-9) / max(step - self._first_step, 1)
        affordable = math.ceil(math.log2(max(cost / (budget.snapshot_share * step_time), 1)))
        return 1 << max(affordable, (step // _SNAPSHOTS_A_DOUBLING).bit_length() - 1)

    def _begin_snapshot(self) -> None:
        spent = self.budget.snapshot_seconds
        if spent > self._spent_before:
            self._cost, self._spent_before = spent - self._spent_before, spent


def _reaches_multiple(first: int, last: int, every: int) -> bool:
    return last // every > (first - 1) // every

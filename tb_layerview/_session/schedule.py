"""Decides which steps get a snapshot, and keeps account of what snapshots cost."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from tb_layerview._core.locks import ProcessLock
from tb_layerview._session.frequency import Frequency

_SNAPSHOTS_A_DOUBLING = 128
"""With this many between step n and step 2n, a million steps have about 1,800."""


class Schedule:
    def __init__(
        self, frequency: Frequency, overhead: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.frequency = frequency
        self.agree: Callable[[int, bool], bool] = lambda step, own: own
        """Turns this process's decision on a step into that of all workers, whose clocks differ."""
        self._overhead = overhead
        self._clock = clock
        self._lock = ProcessLock()
        self._due: set[int] = set()
        self._latest: int | None = None
        self._first_step = 0
        self._began: float | None = None
        self._last_time = -math.inf
        self._set_aside = 0.0
        self._spent = 0.0
        self._spent_before = 0.0
        self._cost = math.inf
        self._timing = threading.local()

    def due(self, step: int, first: int | None = None) -> bool:
        """Whether to take a snapshot at `step`; always the same answer for the same step.

        A loop that runs the steps from `first` to `step` as one asks for all of them at once.
        """
        first = step if first is None else first
        unit, every = self.frequency
        with self._lock:
            if self._began is None:
                self._began, self._first_step = self._clock(), first
            if unit == "steps":
                return step in self._due or _reaches_multiple(first, step, int(every))
            if unit in ("auto", "seconds") and (self._latest is None or step > self._latest):
                self._latest = step
                own = self._decide_auto(first, step) if unit == "auto" else self._decide_timed()
                if self.agree(step, own):
                    self._due.add(step)
            return step in self._due

    def grant(self, step: int) -> None:
        """Makes `due` true for a step whose snapshot has another cause, such as an epoch's end."""
        with self._lock:
            self._due.add(step)

    def due_after_epoch(self, epoch: int) -> bool:
        """`epoch` is 0-based."""
        return self.frequency.unit == "epochs" and (epoch + 1) % self.frequency.every == 0

    def charge(self, seconds: float) -> None:
        """Counts time that a snapshot took against the budget."""
        with self._lock:
            if self._began is None:
                self._began = self._clock() - seconds
            self._spent += seconds

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Charges the block's time as a snapshot's. Blocks may nest."""
        outermost = not getattr(self._timing, "running", False)
        self._timing.running, began = True, self._clock()
        try:
            yield
        finally:
            if outermost:
                self._timing.running = False
                self.charge(self._clock() - began)

    def set_aside(self, seconds: float) -> None:
        """Leaves a one-off compile out of the wall time that the budget is a share of."""
        self._set_aside += seconds

    @property
    def share(self) -> float:
        """The share of wall time that snapshots have taken."""
        return min(self._spent / max(self._elapsed(), 1e-9), 1.0)

    def _elapsed(self) -> float:
        return 0.0 if self._began is None else self._clock() - self._began - self._set_aside

    def _decide_timed(self) -> bool:
        if self._clock() - self._last_time < self.frequency.every:
            return False
        self._last_time = self._clock()
        return True

    def _decide_auto(self, first: int, step: int) -> bool:
        latest = self._spent - self._spent_before
        # The lower of the last two, so that one slow snapshot does not thin out all that follow.
        cost = min(latest, self._cost)
        dense = not self._due or step <= 0 or max(first - 1, 0).bit_length() < step.bit_length()
        if not dense:
            elapsed = self._elapsed()
            step_time = max(elapsed - self._spent, 1e-9) / max(step - self._first_step, 1)
            affordable = 2 ** math.ceil(math.log2(max(cost / (self._overhead * step_time), 1)))
            thinned = 2 ** max((step // _SNAPSHOTS_A_DOUBLING).bit_length() - 1, 0)
            if not _reaches_multiple(first, step, max(affordable, thinned)):
                return False
            if self._spent + cost > self._overhead * elapsed:
                return False
        self._cost, self._spent_before = latest, self._spent
        return True


def _reaches_multiple(first: int, last: int, every: int) -> bool:
    return last // every > (first - 1) // every

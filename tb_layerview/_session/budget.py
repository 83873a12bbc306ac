"""Keeps account of the time that recording takes, and says whether a snapshot fits into what is left."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

CHECKS, SNAPSHOTS, WAITING = "checks", "snapshots", "waiting"
"""What time is spent on. A wait for the training's own work is no cost."""

LOAN = 1.0
"""Seconds that a run may borrow in all, so that a short one has a history."""
_LEAST_SHARE = 0.25
"""Of the budget, for snapshots, however much the checks take."""
_TIMED_SHARE = 0.85
"""Of the budget. The rest is for what no clock here sees, such as caches that a snapshot leaves cold."""


class Budget:
    def __init__(self, overhead: float, clock: Callable[[], float]) -> None:
        self.exempt = True
        """Whether the time of snapshots goes uncharged just now."""
        self.snapshot_seconds = 0.0
        """Charged or not."""
        self.is_whole = True
        """False if checks run where they cannot be timed. They are then taken to use up the budget."""
        self._overhead, self._clock = overhead, clock
        self._began: float | None = None
        self._set_aside = self._checks = self._charged = self._borrowed = 0.0
        self._running = threading.local()

    def begin(self, ago: float = 0.0) -> None:
        if self._began is None:
            self._began = self._clock() - ago

    def spend(self, what: str, seconds: float) -> None:
        if what == CHECKS:
            self._checks += seconds
        elif what == SNAPSHOTS:
            self.begin(seconds)
            self.snapshot_seconds += seconds
            self._charged += 0.0 if self.exempt else seconds

    def spending(self, what: str) -> _Block:
        """Times a block. One inside it has its own time."""
        return _Block(self, what)

    @contextlib.contextmanager
    def charging(self, charged: bool) -> Iterator[None]:
        """Says for a block whether the time of snapshots is charged."""
        exempt, self.exempt = self.exempt, not charged
        try:
            yield
        finally:
            self.exempt = exempt

    def switch(self, what: str | None) -> str | None:
        """Ends the time of what this thread was doing, and returns what that was."""
        now, (before, since) = self._clock(), getattr(self._running, "block", (None, 0.0))
        self._running.block = what, now
        if before is not None:
            self.spend(before, now - since)
        return before

    def set_aside(self, seconds: float) -> None:
        """Leaves a compile out of the wall time that the budget is a share of."""
        self._set_aside += seconds

    @property
    def elapsed(self) -> float:
        return 0.0 if self._began is None else self._clock() - self._began - self._set_aside

    @property
    def share(self) -> float:
        """The share of wall time that recording has taken, uncharged snapshots included."""
        return min((self._checks + self.snapshot_seconds) / max(self.elapsed, 1e-9), 1.0)

    @property
    def snapshot_share(self) -> float:
        """The share of wall time that is there for snapshots."""
        checks = self._checks / max(self.elapsed, 1e-9) if self.is_whole else self._overhead
        return max(_TIMED_SHARE * self._overhead - checks, _LEAST_SHARE * self._overhead)

    def take(self, seconds: float, *, may_borrow: bool) -> bool:
        """Whether a snapshot of about this cost fits. None does without a loan while one is owed."""
        lacking = min(self._charged + seconds - self.snapshot_share * self.elapsed, seconds)
        if lacking > 0 and (not may_borrow or self._borrowed + lacking > LOAN):
            return False
        self._borrowed += max(lacking, 0.0)
        return True


class _Block:
    """It is entered several times a step, so it is no generator."""

    def __init__(self, budget: Budget, what: str) -> None:
        self._budget, self._what = budget, what

    def __enter__(self) -> None:
        self._outer = self._budget.switch(self._what)

    def __exit__(self, *exception: object) -> None:
        self._budget.switch(self._outer)

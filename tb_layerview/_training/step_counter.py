"""Which step an update belongs to, where a run has several optimizers or changes one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class HasStep(Protocol):
    step: int


@dataclass(eq=False)
class Updater:
    """One watched optimizer."""

    model: str
    weights: frozenset[int]
    """The `id` of each weight that it updates."""
    retire: Callable[[], None]
    """Ends its recording, once another has taken its place."""
    done: int = 0
    """The step of its latest update, or the step at which it joined."""
    number: int = 1
    """Counts the updaters of one `model`."""
    has_updated: bool = False
    idle: list[Updater] = field(default_factory=list)
    """Those that had been updating when it joined, and have not since."""


class Moment(NamedTuple):
    step: int
    updating: list[Updater]


class StepCounter:
    """The first updater's updates are the run's steps. Others may update before or after it."""

    def __init__(self, run: HasStep) -> None:
        self._run = run
        self._updaters: list[Updater] = []

    def moment(self) -> Moment:
        return Moment(self._run.step, [updater for updater in self._updaters if updater.has_updated])

    def join(self, updater: Updater, since: Moment | None = None) -> None:
        """`since` is when it was made, for one that is only seen at its first update."""
        step, updating = since or self.moment()
        taken = {other.number for other in self._updaters if other.model == updater.model}
        updater.number = next(n for n in itertools.count(1) if n not in taken)
        updater.done = min(step, self._run.step)
        updater.idle = [other for other in updating if other in self._updaters]
        self._updaters.append(updater)

    def leave(self, updater: Updater) -> None:
        self._updaters.remove(updater)
        self._wake(updater)

    def next_step(self, updater: Updater) -> int | None:
        """None for a second update within one step of the run."""
        now = self._run.step
        if self._may_lead(updater):
            return now + 1
        step = min(max(updater.done + 1, now), now + 1)
        return step if step > updater.done else None

    def last_seen(self, updater: Updater) -> int:
        """The steps after this one have passed without an update of its own."""
        return self._run.step if self._may_lead(updater) else updater.done

    def begin_update(self, updater: Updater) -> None:
        """A newcomer takes the place of an idle optimizer of the same weights, or else of an idle leader."""
        updaters = self._updaters
        replaced = [other for other in updater.idle if other.weights & updater.weights]
        if replaced or self._may_lead(updater):
            place = min(map(updaters.index, replaced), default=0)
            updaters.remove(updater)
            updaters.insert(place, updater)
        for other in replaced:
            if other.model == updater.model:
                updater.number = min(updater.number, other.number)
            other.retire()
        updater.idle = []
        self._wake(updater)

    def end_update(self, updater: Updater, step: int) -> None:
        updater.done, updater.has_updated = step, True
        if updater is self._updaters[0]:
            self._run.step = step

    def _may_lead(self, updater: Updater) -> bool:
        """Optimizers of the very same weights take turns, as Adam and L-BFGS do."""
        first = self._updaters[0]
        return updater is first or first in updater.idle or (updater.weights or None) == first.weights

    def _wake(self, updater: Updater) -> None:
        for other in self._updaters:
            if updater in other.idle:
                other.idle.remove(updater)

"""Reports the updates of one watched optimizer to the engine."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core import paths
from tb_layerview._core.kinds import ACTIVATIONS, DATA, WEIGHTS
from tb_layerview._core.locks import ProcessLock
from tb_layerview._core.observations import Optimizer
from tb_layerview._core.paths import PathFilter
from tb_layerview._recorder import user_trees
from tb_layerview._session.budget import SNAPSHOTS
from tb_layerview._session.notes import Notes
from tb_layerview._session.session import Session
from tb_layerview._session.steps import Phase
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step import Step, Upcoming
from tb_layerview._training.step_counter import Moment, StepCounter, Updater, counter_of
from tb_layerview._training.step_monitor import StepMonitor, monitor_for
from tb_layerview._training.step_report import GradientNorms, Rate, Sight, StepReport, Timing
from tb_layerview.optax._layout import Layout, Pytrees, Weight

FAILURE = "Cannot record an update of the optimizer"
_NO_PARAMS = "update was not given the params."
_SAME_PATHS = "Two optimizers hold different weights under the same paths. Give each its own name in watch."


@dataclass(frozen=True, eq=False)
class Watch:
    """One call of `watch`."""

    kinds: frozenset[str]
    selection: PathFilter
    made: Moment | None
    faults: list[str] = field(default_factory=list)
    """Of its traces, which every run that they serve should know of."""


class Numbers(NamedTuple):
    norms: Any
    """Of the layout's trained weights."""
    rate: Any
    is_update: Any
    """False while gradients only accumulate."""
    own_count: Any


class Tensors(NamedTuple):
    """By the pytree's own paths."""

    weights: dict[str, Any]
    """Before the update."""
    gradients: dict[str, Any]
    updates: dict[str, Any]


def moment_of(session: Session | None) -> Moment | None:
    return counter_of(session).moment() if session else None


class Followers:
    """Those of one run. JAX may make host calls from several threads at once."""

    def __init__(self, make: Callable[[Watch, Layout], Follower], notes: Notes) -> None:
        self.lock = ProcessLock()
        self._make, self._notes = make, notes
        self._all: dict[tuple[Watch, Layout], Follower] = {}

    def of(self, watch: Watch, layout: Layout) -> Follower:
        found = self._all.get((watch, layout))
        if found is None or found.finished:
            found = self._all[watch, layout] = self._make(watch, layout)
            if any(found.collides_with(other) for other in self._all.values() if not other.finished):
                self._notes.warn(_SAME_PATHS)
        return found


def followers_of(session: Session) -> Followers:
    def make(watch: Watch, layout: Layout) -> Follower:
        root = watch.selection.root
        names = user_trees.names_for(session, [paths.join(root, own) for own in layout.shapes])
        renamed = {own: names.paths[paths.join(root, own)] for own in layout.shapes}
        below = {own: path[len(root) :].strip("/") for own, path in renamed.items()}
        tree = ModelTree.of(layout.model(below), Pytrees(), root, watch.selection)
        for fault in watch.faults:
            session.notes.add(fault)
        session.steps.count_updates()
        monitor = monitor_for(session, tree, watch.kinds - {ACTIVATIONS, DATA})
        made = watch.made or Moment(session.start.step - session.steps.moved, [])
        follower = Follower(monitor, counter_of(session), layout, renamed, made)
        session.before_close.insert(0, follower.finish)
        return follower

    return session.extension(Followers, lambda: Followers(make, session.notes))


class Follower:
    """Each update calls `begin`, and then `complete` if that asks for the tensors."""

    def __init__(
        self,
        monitor: StepMonitor,
        counter: StepCounter,
        layout: Layout,
        renamed: dict[str, str],
        made: Moment,
    ) -> None:
        self.finished = False
        self._monitor, self._counter, self._paths = monitor, counter, renamed
        self._trained = tuple(renamed[own] for own in layout.trained)
        self._shapes = {renamed[own]: shape.shape for own, shape in layout.shapes.items()}
        weights = frozenset(hash((path, self._shapes[path])) for path in self._trained)
        self._updater = Updater(monitor.tree.root, weights, self.finish)
        counter.join(self._updater, made)
        self._waiting: tuple[Step, StepReport] | None = None
        self._requests, self._asked_at = 0, 0.0
        self._broken: tuple[Step, StepReport, Tensors] | None = None
        """A step with a NaN or Inf, until the next one shows whether the loop has applied it."""
        self._started = False

    def collides_with(self, other: Follower) -> bool:
        return any(other._shapes.get(path, shape) != shape for path, shape in self._shapes.items())

    def next_step(self) -> int | None:
        return self._counter.next_step(self._updater)

    def begin(self, numbers: Numbers, *, compiled: bool = False) -> int:
        """A ticket for `complete` if the tensors are wanted, else 0."""
        monitor, counter, updater = self._monitor, self._counter, self._updater
        if not numbers.is_update:
            counter.has_reached(Phase.BACKWARD)
            return 0
        with self._guarded():
            self._record_waiting(None)  # In an unrolled loop, its tensors may come after this.
        with self._guarded():
            number, since = self.next_step(), counter.last_seen(updater)
            counter.begin_update(updater)
            if number is None:
                return 0
            count = None if numbers.own_count is None else int(numbers.own_count)
            norms = numbers.norms
            report = StepReport(
                optimizer=updater.series or counter.series_of(updater, updater.weights),
                rates=() if numbers.rate is None else (Rate(float(numbers.rate)),),
                norms=None if norms is None else GradientNorms.of_weights(self._trained, norms),
                observations=[]
                if updater.has_updated
                else [Optimizer(0, "optax", "", monitor.tree.root, count)],
                timing=Timing(None, checks=None) if compiled else None,
            )
            counter.end_update(updater, number)
            step = monitor.step_begins(Upcoming(number, imminent=True, since=since))
            self._waiting = step, report
            if self._broken or step.snapshot or monitor.is_broken(report) or not self._started:
                self._requests, self._asked_at = self._requests + 1, time.perf_counter()
                return self._requests
            self._record_waiting(None)
        return 0

    def complete(self, ticket: int, tensors: Tensors) -> None:
        if self._waiting and ticket == self._requests:
            self._monitor.budget.spend(SNAPSHOTS, time.perf_counter() - self._asked_at)
            with self._guarded():
                self._record_waiting(Tensors(*map(self._renamed, tensors)))

    def finish(self) -> None:
        if not self.finished:
            self.finished, last = True, self._counter.last_seen(self._updater)
            self._counter.leave(self._updater)
            with self._guarded():
                self._record_waiting(None)
                self._record_broken(None)
                self._monitor.close(last, None)

    def _renamed(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {path: tensors[own] for own, path in self._paths.items() if own in tensors}

    def _record_waiting(self, tensors: Tensors | None) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        step, report = waiting
        self._record_broken(tensors)
        if tensors and not self._started:
            self._started = True
            if not tensors.weights:
                lost, root = self._monitor.kinds & {WEIGHTS}, self._monitor.tree.root
                self._monitor.notes.missing(lost, _NO_PARAMS, root or None)
        if tensors and report.norms and not math.isfinite(report.norms.total):
            report = replace(report, norms=self._exact_norms(tensors.gradients))
        if tensors and self._monitor.is_broken(report):
            kept = Tensors(*({path: np.array(x) for path, x in each.items()} for each in tensors))
            self._broken = step, report, kept
        else:
            self._record(step, report, tensors or Tensors({}, {}, {}))

    def _exact_norms(self, gradients: Mapping[str, Any]) -> GradientNorms:
        """In float64, where no square of a finite gradient overflows."""
        norms = [np.linalg.norm(np.abs(gradients[path]).astype(np.float64)) for path in self._trained]
        return GradientNorms.of_weights(self._trained, np.array(norms))

    def _record_broken(self, following: Tensors | None) -> None:
        """Loss scaling leaves such an update out, within the optimizer or after it."""
        broken, self._broken = self._broken, None
        if broken:
            step, report, own = broken
            skipped = not any(update.any() for update in own.updates.values())
            if following and following.weights:
                skipped = all(np.array_equal(x, following.weights[path]) for path, x in own.weights.items())
            self._record(step, replace(report, skipped=skipped), own)

    def _record(self, step: Step, report: StepReport, tensors: Tensors) -> None:
        monitor, tree, (weights, gradients, updates) = self._monitor, self._monitor.tree, tensors
        trained = [] if report.skipped else [path for path in self._trained if path in updates]

        def before(weight: Weight) -> Any:
            return weights.get(weight.path(tree))

        def after(weight: Weight) -> Any:
            path = weight.path(tree)
            if path not in weights or path not in trained:
                return weights.get(path)
            return (weights[path] + updates[path]).astype(weights[path].dtype)

        own = {path: gradients[path] for path in trained if path in gradients}
        sight = Sight() if step.inspected and updates else None
        report = replace(
            report, gradients=own, sight=sight, weights=before if weights else None, changing=trained
        )
        monitor.gradients_ready(step, report)
        given = {path: updates[path] for path in trained if step.snapshot and not weights}
        monitor.update_done(step, after if updates else None, given)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._monitor.guarded(failure=FAILURE), np.errstate(all="ignore"):
            yield

"""Reports the updates of one watched optimizer to the engine."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core import paths
from tb_layerview._core.kinds import ACTIVATIONS, DATA, WEIGHTS
from tb_layerview._core.locks import ProcessLock
from tb_layerview._core.observations import Optimizer
from tb_layerview._core.paths import PathFilter
from tb_layerview._recorder import user_trees
from tb_layerview._session.budget import CHECKS, SNAPSHOTS
from tb_layerview._session.session import Session
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_cost import one_pass
from tb_layerview._training.step_counter import Moment, StepCounter, Updater
from tb_layerview._training.step_monitor import monitor_for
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


def _counter_of(session: Session) -> StepCounter:
    return session.extension(StepCounter, lambda: StepCounter(session))


def moment_of(session: Session | None) -> Moment | None:
    return _counter_of(session).moment() if session else None


class Followers:
    """Those of one run. JAX may make host calls from several threads at once."""

    def __init__(self, session: Session) -> None:
        self.lock = ProcessLock()
        self._session = session
        self._all: dict[tuple[Watch, Layout], Follower] = {}

    def of(self, watch: Watch, layout: Layout) -> Follower:
        found = self._all.get((watch, layout))
        if found is None or found.finished:
            found = self._all[watch, layout] = Follower(self._session, watch, layout)
            if any(found.collides_with(other) for other in self._all.values() if not other.finished):
                self._session.notes.warn(_SAME_PATHS)
        return found


def followers_of(session: Session) -> Followers:
    return session.extension(Followers, lambda: Followers(session))


class Follower:
    """Each update calls `begin`, and then `complete` if that asks for the tensors."""

    def __init__(self, session: Session, watch: Watch, layout: Layout) -> None:
        self.finished = False
        self._session, root = session, watch.selection.root
        names = user_trees.names_for(session, [paths.join(root, own) for own in layout.shapes])
        self._paths = {own: names.paths[paths.join(root, own)] for own in layout.shapes}
        self._trained = tuple(self._paths[own] for own in layout.trained)
        self._shapes = {self._paths[own]: shape.shape for own, shape in layout.shapes.items()}
        below = {own: path[len(root) :].strip("/") for own, path in self._paths.items()}
        tree = ModelTree.of(layout.model(below), Pytrees(), root, watch.selection)
        self._monitor = monitor_for(session, tree, watch.kinds - {ACTIVATIONS, DATA})
        self._counter = _counter_of(session)
        self._updater = Updater(
            root, frozenset(hash((p, self._shapes[p])) for p in self._trained), self.finish
        )
        self._counter.join(self._updater, watch.made or Moment(session.start.step, []))
        self._waiting: StepReport | None = None
        self._asked_at, self._idle_since = 0.0, 0
        self._broken: tuple[StepReport, Tensors] | None = None
        """A step with a NaN or Inf, until the next one shows whether the loop has applied it."""
        self._started = False
        session.before_close.insert(0, self.finish)

    def collides_with(self, other: Follower) -> bool:
        return any(other._shapes.get(path, shape) != shape for path, shape in self._shapes.items())

    def next_step(self) -> int | None:
        return self._counter.next_step(self._updater)

    def begin(self, numbers: Numbers, untimed: int = 0) -> int:
        """The step if its tensors are wanted, else 0. Compiled checks have read `untimed` elements."""
        if not numbers.is_update:
            return 0
        with self._guarded():
            self._record_waiting(None)  # In an unrolled loop, its tensors may come after this.
            self._monitor.conclude()
        with self._guarded():
            step, self._idle_since = self.next_step(), self._counter.last_seen(self._updater)
            self._counter.begin_update(self._updater)
            if step is None:
                return 0
            count = None if numbers.own_count is None else int(numbers.own_count)
            settings = Optimizer(step, "optax", "", self._monitor.tree.root, count)
            observations = [] if self._updater.has_updated else [settings]
            self._counter.end_update(self._updater, step)
            self._monitor.scalars.number = self._updater.number
            self._waiting = report = StepReport(
                step,
                rates=() if numbers.rate is None else (Rate(float(numbers.rate)),),
                norms=None
                if numbers.norms is None
                else GradientNorms.of_weights(self._trained, numbers.norms),
                observations=observations,
                timing=Timing(None, checks=one_pass(untimed), estimated=one_pass(untimed))
                if untimed
                else None,
            )
            if not self._broken:
                self._monitor.plan(step, since=self._idle_since)
            if self._broken or self._monitor.due or self._monitor.is_broken(report) or not self._started:
                self._asked_at = time.perf_counter()
                return step
            self._record_waiting(None)
        return 0

    def complete(self, step: int, tensors: Tensors) -> None:
        if self._waiting and self._waiting.step == step:
            self._session.schedule.budget.spend(SNAPSHOTS, time.perf_counter() - self._asked_at)
            with self._guarded():
                self._record_waiting(Tensors(*map(self._renamed, tensors)))

    def finish(self) -> None:
        if not self.finished:
            self.finished = True
            self._counter.leave(self._updater)
            with self._guarded():
                self._record_waiting(None)
                self._record_broken(None)
                self._monitor.finish(self._updater.done, None)

    def _renamed(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {path: tensors[own] for own, path in self._paths.items() if own in tensors}

    def _record_waiting(self, tensors: Tensors | None) -> None:
        report, self._waiting = self._waiting, None
        if report is None:
            return
        if self._broken:
            self._record_broken(tensors)
            self._monitor.plan(report.step, since=self._idle_since)
        if tensors and not self._started:
            self._start(report.step - 1, tensors.weights)
        if tensors and report.norms and not math.isfinite(report.norms.total):
            report = replace(report, norms=self._exact_norms(tensors.gradients))
        if tensors and self._monitor.is_broken(report):
            self._broken = report, Tensors(*({p: np.array(x) for p, x in each.items()} for each in tensors))
        else:
            self._record(report, tensors)

    def _exact_norms(self, gradients: Mapping[str, Any]) -> GradientNorms:
        """In float64, where no square of a finite gradient overflows."""
        norms = [np.linalg.norm(np.abs(gradients[path]).astype(np.float64)) for path in self._trained]
        return GradientNorms.of_weights(self._trained, np.array(norms))

    def _start(self, step: int, weights: Mapping[str, Any]) -> None:
        self._started = True
        if weights:
            self._monitor.start(step, lambda weight: weights.get(weight.path(self._monitor.tree)))
        elif self._monitor.records(WEIGHTS):
            self._session.notes.missing([WEIGHTS], _NO_PARAMS, self._monitor.tree.root or None)

    def _record_broken(self, following: Tensors | None) -> None:
        """Loss scaling leaves such an update out, within the optimizer or after it."""
        broken, self._broken = self._broken, None
        if broken:
            report, own = broken
            skipped = not any(update.any() for update in own.updates.values())
            if following and following.weights:
                skipped = all(np.array_equal(x, following.weights[path]) for path, x in own.weights.items())
            self._record(replace(report, skipped=skipped), own._replace(updates={}) if skipped else own)
            self._monitor.conclude()

    def _record(self, report: StepReport, tensors: Tensors | None) -> None:
        monitor, tree = self._monitor, self._monitor.tree
        if tensors is None:
            monitor.report(report)
            return
        weights, gradients, updates = tensors
        trained = [] if report.skipped else [path for path in self._trained if path in updates]

        def after(weight: Weight) -> Any:
            path = weight.path(tree)
            if path not in weights or path not in trained:
                return weights.get(path)
            return (weights[path] + updates[path]).astype(weights[path].dtype)

        own = {path: gradients[path] for path in trained if path in gradients}
        monitor.report(replace(report, gradients=own, sight=Sight() if monitor.inspects else None))
        if weights:
            monitor.before_update(lambda weight: weights.get(weight.path(tree)), lambda: trained)
        else:
            monitor.add_updates({path: updates[path] for path in trained})
        monitor.after_update(after)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        session = self._session
        with session.schedule.budget.spending(CHECKS), session.guard(FAILURE), np.errstate(all="ignore"):
            yield

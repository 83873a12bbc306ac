"""Runs the training steps of one `fit`, and reports each to the engine."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core.kinds import GRADIENTS
from tb_layerview._core.observations import Observation
from tb_layerview._recorder import traced_calls
from tb_layerview._session.budget import WAITING
from tb_layerview._session.session import Session
from tb_layerview._training import step as engine
from tb_layerview._training.step_monitor import StepMonitor
from tb_layerview._training.step_report import FiniteFlags, GradientNorms, Rate, Read, StepReport, Timing
from tb_layerview.keras import _aux_outputs, _backends, _internals, _sights, _step_tensors
from tb_layerview.keras._curves import Curves, on_host
from tb_layerview.keras._stepper import FULL, Step, Stepper, Whole

_WORTH_RUNNING_AHEAD = 0.005
"""Seconds of a step. Below this the host is the slower of the two, and reading late gains nothing."""


class _Dispatched(NamedTuple):
    step: Step
    planned: engine.Step
    batch: Any
    ends_execution: bool


class Training:
    def __init__(
        self,
        model: Any,
        session: Session,
        monitor: StepMonitor,
        curves: Curves,
        epochs: int | None,
        *,
        overlaps: bool,
    ) -> None:
        """With `overlaps`, a step is left to run while Keras fetches the next batch."""
        self.curves = curves
        self.epoch = 0
        self.batch = 0
        self.epoch_length: int | None = None
        self._optimizer, self._epochs = model.optimizer, epochs
        self._session, self._monitor = session, monitor
        self._budget = session.schedule.budget
        self._value = _backends.current().reader(model)
        self._overlaps = overlaps
        self._dispatched: _Dispatched | None = None
        self._observations: list[Observation] = [*_sights.settings_of(session.step + 1, model)]
        self._stale = _backends.current().stale_gradients(model, monitor, session.before_close.append)
        self._ended = 0.0
        self._seconds = deque([0.0], maxlen=8)
        """Of the latest steps."""

    def step(self, stepper: Stepper | Whole, state: Any, batch: Any, *, ends_execution: bool) -> Step:
        session, number = self._session, self._session.step + 1
        ends_epoch = self.batch + 1 == self.epoch_length
        upcoming = engine.Upcoming(
            number,
            epoch=self.epoch,
            batch=self.batch,
            ends_epoch=ends_epoch,
            last=ends_epoch and self.epoch + 1 == self._epochs,
            compiles=stepper.needs_compile(batch),
        )
        # A step takes its state away, so one that needs the weights waits for the step before it.
        if not self._runs_ahead() or (planned := self._plan(upcoming)).needs_weights:
            self.finish_step(state)
            changing = functools.partial(self._changing_weights, state)
            planned = self._plan(upcoming._replace(weights=self._reader(state), changing=changing))
        session.step = number
        try:
            step = stepper.run(state, batch, snapshot=planned.snapshot)
        except BaseException:
            session.step = number - 1
            raise
        self.finish_step(step.state)
        self._dispatched = _Dispatched(step, planned, batch, ends_execution)
        self.batch += 1
        if not self._overlaps or planned.needs_weights or step.first_run or ends_epoch:
            self.finish_step()
        return step

    def finish_step(self, state: Any = None) -> None:
        """Waits for the step that is unread and records it. `state` is where its weights are by now."""
        dispatched, self._dispatched = self._dispatched, None
        if dispatched is None:
            return
        with self._monitor.guarded():
            with self._budget.spending(WAITING):
                dispatched.step.aux.fetch()
            self._monitor.gradients_ready(dispatched.planned, self._report(dispatched))
            self._monitor.update_done(dispatched.planned, self._reader(state or dispatched.step.state))
        if dispatched.ends_execution:
            with self._monitor.guarded(failure="Cannot record the scalars"):
                self.curves.end_execution(dispatched.planned.number)

    def end_epoch(self, *, last: bool) -> None:
        self._monitor.between_steps(self._session.step, self._reader(None), self.epoch, last=last)
        self.epoch_length = self.batch

    def end(self, *, weights: bool) -> None:
        self.finish_step()
        self.curves.write_point(self._session.step)
        self._monitor.close(self._session.step, self._reader(None) if weights else None)

    def _runs_ahead(self) -> bool:
        """Whether to dispatch a step before the last is recorded. A broken one's weights must not be lost."""
        if self._dispatched is None or min(self._seconds) <= _WORTH_RUNNING_AHEAD:
            return False
        aux = self._dispatched.step.aux
        with self._monitor.guarded(WAITING):
            aux.fetch()
            numbers = [*aux.of(_aux_outputs.Norms), *aux.of(_aux_outputs.BatchValue)]
            return all(np.isfinite(on_host(x)).all() for _, x in numbers)
        return False

    def _plan(self, upcoming: engine.Upcoming) -> engine.Step:
        with self._monitor.guarded(failure="Cannot prepare a snapshot"):
            return self._monitor.step_begins(upcoming)
        return engine.Step(upcoming.number)

    def _reader(self, state: Any) -> Read:
        """`state` is the JAX backend's, or None where the variables hold their values."""
        return functools.partial(self._value, state)

    def _changing_weights(self, state: Any) -> list[str] | None:
        """Under gradient accumulation, most steps change nothing."""
        inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        if every := getattr(inner, "gradient_accumulation_steps", None):
            done = int(on_host(self._value(state, _internals.batch_counter(self._optimizer))))
            if (done + 1) % every:
                return None
        return self._monitor.tree.trainable()

    def _report(self, dispatched: _Dispatched) -> StepReport:
        step, planned, batch, _ = dispatched
        number = planned.number
        monitor, notes, aux = self._monitor, self._session.notes, step.aux
        began, self._ended = max(step.began, self._ended), time.perf_counter()
        self._seconds.append(self._ended - began)
        timing = Timing(self._seconds[-1], step.first_run, *step.checks)
        scalars = self.curves.add(step, number)
        norms, flags, skipped = None, None, False
        for of, tensor in aux.of(_aux_outputs.Norms):
            norms = GradientNorms.of_weights(of.weights, of.read(on_host(tensor)))
            skipped = of.skips and not math.isfinite(norms.total)
        for flagged, tensor in aux.of(_aux_outputs.Flags):
            flags = FiniteFlags(flagged.layers, on_host(tensor))
        for entry in _step_tensors.logged(step, number):
            traced_calls.record(self._session, entry, number)
        full, due, sight = step.tier == FULL, planned.snapshot, None
        if planned.inspected:
            with monitor.inspecting():
                sight = _sights.of_step(aux, batch, monitor.tree, on_device=full)
        observations, self._observations = [*self._observations, *self._stale()], []
        return StepReport(
            scalars,
            rates=tuple(Rate(float(on_host(x)), *rate) for rate, x in aux.of(_aux_outputs.LearningRate)),
            norms=norms,
            skipped=skipped,
            flags=flags,
            second_look=functools.partial(_step_tensors.look_at, batch),
            timing=timing,
            examples=_sights.examples_in(batch),
            observations=observations,
            sight=sight,
            gradients=_step_tensors.gradients(step, monitor.tree, notes)
            if full and GRADIENTS in monitor.kinds
            else {},
            activations=_step_tensors.activations(step, batch, monitor, notes) if full or due else None,
        )

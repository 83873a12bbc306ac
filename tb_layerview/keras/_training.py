"""Runs the training steps of one `fit`, and reports each to the engine."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from typing import Any, NamedTuple

from tb_layerview._core.kinds import GRADIENTS
from tb_layerview._core.observations import Observation
from tb_layerview._recorder import traced_calls
from tb_layerview._session.budget import CHECKS, WAITING
from tb_layerview._session.session import Session
from tb_layerview._training.step_monitor import StepMonitor
from tb_layerview._training.step_report import FiniteFlags, GradientNorms, Rate, Read, StepReport, Timing
from tb_layerview.keras import _aux_outputs, _backends, _internals, _sights, _step_tensors
from tb_layerview.keras._curves import Curves, on_host
from tb_layerview.keras._stepper import FULL, Step, Stepper, Whole

_WORTH_RUNNING_AHEAD = 0.005
"""Seconds of a step. Below this the host is the slower of the two, and reading late gains nothing."""


class _Dispatched(NamedTuple):
    step: Step
    number: int
    batch: Any
    position: int
    """In its epoch."""
    ends_execution: bool
    inspected: bool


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
        self._stale = _backends.current().stale_gradients(model, monitor.tree, session.before_close.append)
        self._ended = 0.0
        self._seconds = deque([0.0], maxlen=8)
        """Of the latest steps."""

    def begin(self, state: Any) -> None:
        if not (self._session.start.continues and self._session.step):
            self._monitor.start(self._session.step, self._reader(state))

    def step(self, stepper: Stepper | Whole, state: Any, batch: Any, *, ends_execution: bool) -> Step:
        session, monitor, number = self._session, self._monitor, self._session.step + 1
        ends_epoch = self.batch + 1 == self.epoch_length
        plan = functools.partial(self._plan, number, stepper.needs_compile(batch), ends_epoch=ends_epoch)
        # A step takes its state away, so one that needs the weights waits for the step before it.
        if not (self._runs_ahead() and plan()):
            self.finish_step(state)
            plan()
        with self._budget.spending(CHECKS), session.guard("Cannot prepare a snapshot"):
            monitor.before_step(self._reader(state))
            monitor.before_update(self._reader(state), lambda: self._changing_weights(state))
        session.step = number
        try:
            step = stepper.run(state, batch, snapshot=monitor.due)
        except BaseException:
            session.step = number - 1
            raise
        self.finish_step(step.state, number)
        self._dispatched = _Dispatched(step, number, batch, self.batch, ends_execution, monitor.inspects)
        self.batch += 1
        if not self._overlaps or monitor.due or step.first_run or ends_epoch:
            self.finish_step()
        return step

    def finish_step(self, state: Any = None, state_step: int | None = None) -> None:
        """Waits for the step that is unread and records it. `state` is a later one, of `state_step`."""
        dispatched, self._dispatched = self._dispatched, None
        if dispatched is None:
            return
        with self._budget.spending(CHECKS):
            with self._session.guard("Cannot record a step"):
                with self._budget.spending(WAITING):
                    dispatched.step.aux.fetch()
                self._monitor.report(self._report(dispatched))
                self._monitor.after_update(self._reader(state or dispatched.step.state), state_step)
            if dispatched.ends_execution:
                with self._session.guard("Cannot record the scalars"):
                    self.curves.end_execution(dispatched.number)

    def end_epoch(self, *, last: bool) -> None:
        self._monitor.end_epoch(self._session.step, self.epoch, self._reader(None), last=last)
        self.epoch_length = self.batch

    def end(self, *, weights: bool) -> None:
        self.finish_step()
        self.curves.write_point(self._session.step)
        self._monitor.finish(self._session.step, self._reader(None) if weights else None)

    def _runs_ahead(self) -> bool:
        """Whether to dispatch a step before the last is read, so that the device is never left idle."""
        return self._dispatched is not None and min(self._seconds) > _WORTH_RUNNING_AHEAD

    def _plan(self, number: int, compiles: bool, *, ends_epoch: bool) -> bool:
        """Whether the step is a plain one."""
        with self._budget.spending(CHECKS), self._session.guard("Cannot prepare a snapshot"):
            last = ends_epoch and self.epoch + 1 == self._epochs
            epoch = self.epoch if ends_epoch else None
            self._monitor.plan(number, ends_epoch=epoch, last=last, compiles=compiles)
        return not self._monitor.needs_weights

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
        step, number, batch, position, _, inspected = dispatched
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
            traced_calls.record(self._session, entry)
        full, due, sight = step.tier == FULL, monitor.is_snapshot(number), None
        if inspected:
            with monitor.inspecting():
                sight = _sights.of_step(aux, batch, monitor.tree, on_device=full)
        observations, self._observations = [*self._observations, *self._stale(number)], []
        return StepReport(
            number,
            scalars,
            tuple(Rate(float(on_host(x)), *rate) for rate, x in aux.of(_aux_outputs.LearningRate)),
            norms,
            skipped=skipped,
            flags=flags,
            second_look=functools.partial(_step_tensors.look_at, batch),
            timing=timing,
            epoch=self.epoch,
            batch=position,
            examples=_sights.examples_in(batch),
            observations=observations,
            sight=sight,
            gradients=_step_tensors.gradients(step, monitor.tree, notes)
            if full and monitor.records(GRADIENTS)
            else {},
            activations=_step_tensors.activations(step, batch, monitor, notes) if full or due else None,
        )

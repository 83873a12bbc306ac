"""Runs the training steps of one `fit`, and reports each to the engine."""

from __future__ import annotations

import functools
import math
import time
from typing import Any, NamedTuple

from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS
from tb_layerview._recorder import traced_calls
from tb_layerview._session.budget import CHECKS, WAITING
from tb_layerview._session.session import Session
from tb_layerview._training.step_monitor import StepMonitor
from tb_layerview._training.step_report import FiniteFlags, GradientNorms, Rate, Read, StepReport, Timing
from tb_layerview.keras import _aux_outputs, _backends, _internals, _step_tensors
from tb_layerview.keras._curves import Curves, on_host
from tb_layerview.keras._stepper import FULL, Step, Stepper, Whole


class _Dispatched(NamedTuple):
    step: Step
    number: int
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

    def begin(self, state: Any) -> None:
        if not (self._session.start.continues and self._session.step):
            self._monitor.start(self._session.step, self._reader(state))

    def step(self, stepper: Stepper | Whole, state: Any, batch: Any, *, ends_execution: bool) -> Step:
        self.finish_step(state)
        session, monitor, number = self._session, self._monitor, self._session.step + 1
        ends_epoch = self.batch + 1 == self.epoch_length
        with self._budget.spending(CHECKS), session.guard("Cannot prepare a snapshot"):
            last = ends_epoch and self.epoch + 1 == self._epochs
            monitor.plan(
                number,
                ends_epoch=self.epoch if ends_epoch else None,
                last=last,
                compiles=stepper.needs_compile(batch),
            )
            monitor.before_update(self._reader(state), lambda: self._changing_weights(state))
        session.step = number
        try:
            step = stepper.run(state, batch, snapshot=monitor.due)
        except BaseException:
            session.step = number - 1
            raise
        self._dispatched = _Dispatched(step, number, batch, ends_execution)
        if not self._overlaps or monitor.due or step.first_run or ends_epoch:
            self.finish_step()
        return step

    def finish_step(self, state: Any = None) -> None:
        """Waits for the latest step and records it. `state` is the next step's, if one follows."""
        dispatched, self._dispatched = self._dispatched, None
        if dispatched is None:
            return
        step, number, batch, ends_execution = dispatched
        with self._budget.spending(CHECKS), self._session.guard("Cannot record a step"):
            with self._budget.spending(WAITING):
                step.aux.fetch()
            self._monitor.report(self._report(step, number, batch))
            self._monitor.after_update(self._reader(state or step.state))
        self.batch += 1
        if ends_execution:
            with self._budget.spending(CHECKS), self._session.guard("Cannot record the scalars"):
                self.curves.end_execution(number)

    def end_epoch(self, *, last: bool) -> None:
        self._monitor.end_epoch(self._session.step, self.epoch, self._reader(None), last=last)
        self.epoch_length = self.batch

    def end(self, *, weights: bool) -> None:
        self.finish_step()
        self.curves.write_point(self._session.step)
        self._monitor.finish(self._session.step, self._reader(None) if weights else None)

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

    def _report(self, step: Step, number: int, batch: Any) -> StepReport:
        monitor, notes, aux = self._monitor, self._session.notes, step.aux
        timing = Timing(time.perf_counter() - step.began, step.first_run)
        scalars = self.curves.add(step, number)
        norms, flags, skipped = None, None, False
        for of, tensor in aux.of(_aux_outputs.Norms):
            norms = GradientNorms.of_weights(of.weights, on_host(tensor))
            skipped = of.skips and not math.isfinite(norms.total)
        for flagged, tensor in aux.of(_aux_outputs.Flags):
            flags = FiniteFlags(flagged.layers, on_host(tensor))
        for entry in _step_tensors.logged(step, number):
            traced_calls.record(self._session, entry)
        has = {kind: step.tier == FULL and monitor.records(kind) for kind in (GRADIENTS, ACTIVATIONS)}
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
            batch=self.batch,
            gradients=_step_tensors.gradients(step, monitor.tree, notes) if has[GRADIENTS] else {},
            activations=_step_tensors.activations(step, monitor.tree, notes) if has[ACTIVATIONS] else None,
        )

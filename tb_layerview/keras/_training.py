"""Watches the training steps of one `fit`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks
from tb_layerview._session.session import Session
from tb_layerview._training.vitals import Beat, Vitals
from tb_layerview.keras import _aux_outputs, _internals
from tb_layerview.keras._aux_collector import is_loss
from tb_layerview.keras._curves import Curves, Value, on_host
from tb_layerview.keras._settings import Settings
from tb_layerview.keras._snapshots import Snapshots
from tb_layerview.keras._stepper import FULL, Step, Stepper, Whole


class _Dispatched(NamedTuple):
    step: Step
    number: int
    due: bool
    weights_before: dict[str, Any] | None
    ends_execution: bool


class Training:
    def __init__(
        self, model: Any, session: Session, settings: Settings, snapshots: Snapshots, *, overlaps: bool
    ) -> None:
        """With `overlaps`, a step is left to run while Keras fetches the next batch."""
        self.curves = Curves(session, "train", settings.every, session.step)
        self.epoch = 0
        self.batch = 0
        self.epoch_length: int | None = None
        self.snapshot_count = 0
        self._optimizer = model.optimizer
        self._session = session
        self._snapshots = snapshots
        self._overlaps = overlaps
        self._dispatched: _Dispatched | None = None
        self._snapping = settings.frequency.unit != "never" and bool(settings.kinds)
        self._vitals = Vitals(session, spikes="gradients" in settings.kinds)
        self._updates_owed = False
        self._usual_seconds: float | None = None
        self._compile_seconds = 0.0
        self._groups: dict[_aux_outputs.Squares, tuple[list[str], NDArray[np.intp]]] = {}

    def begin(self, state: Any) -> None:
        if self._snapping and not (self._session.start.continues and self._session.step):
            with self._session.schedule.timed():
                self._snapshots.weights(state, self._session.step)

    def step(self, stepper: Stepper | Whole, state: Any, batch: Any, *, ends_execution: bool) -> Step:
        self.settle(state)
        session, number = self._session, self._session.step + 1
        due, before = False, None
        with session.guard("Cannot prepare a snapshot"):
            due = self._is_due(number)
            if (due or self._updates_owed) and self._updates_weights(state):
                with session.schedule.timed():
                    before = self._snapshots.keep_weights(state)
            self._updates_owed = (due or self._updates_owed) and before is None
        session.step = number
        try:
            step = stepper.run(state, batch, snapshot=due)
        except BaseException:
            session.step = number - 1
            raise
        self._dispatched = _Dispatched(step, number, due, before, ends_execution)
        ordinary = not (due or step.first_run) and before is None and self.batch + 1 != self.epoch_length
        if not (self._overlaps and ordinary):
            self.settle()
        return step

    def settle(self, state: Any = None) -> None:
        """Waits for the latest step and records it. `state` is the next step's, if one follows."""
        dispatched, self._dispatched = self._dispatched, None
        if dispatched is None:
            return
        step, number, due, before, ends_execution = dispatched
        with self._session.guard("Cannot record a step"):
            self._after(step, state or step.state, number, due, before)
        self.batch += 1
        if ends_execution:
            with self._session.guard("Cannot record the scalars"):
                self.curves.end_execution(number)

    def end_epoch(self, *, last: bool) -> None:
        # An epoch of unknown length ends unannounced, so its last step had no snapshot. After the
        # last epoch, early stopping or weight averaging may replace the weights that it left.
        if self._snapping and (last or self._session.schedule.due_after_epoch(self.epoch)):
            self._snapshots.weights(None, self._session.step)
        self.epoch_length = self.batch

    def end(self, *, weights: bool) -> None:
        self.settle()
        self.curves.write_point(self._session.step)
        if self._snapping and weights:
            self._snapshots.weights(None, self._session.step)
            self._report_cost(self._session.step)

    def _is_due(self, number: int) -> bool:
        schedule = self._session.schedule
        wanted, self._vitals.snapshot_wanted = self._vitals.snapshot_wanted, False
        ends_epoch = self.batch + 1 == self.epoch_length and schedule.due_after_epoch(self.epoch)
        if wanted or ends_epoch:
            schedule.grant(number)
        return self._snapping and schedule.due(number)

    def _updates_weights(self, state: Any) -> bool:
        """Under gradient accumulation, most steps change nothing."""
        inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        every = getattr(inner, "gradient_accumulation_steps", None)
        if not every:
            return True
        done = int(on_host(self._snapshots.read(state, _internals.batch_counter(self._optimizer))))
        return bool((done + 1) % every == 0)

    def _after(self, step: Step, state: Any, number: int, due: bool, before: dict[str, Any] | None) -> None:
        session, snapshots = self._session, self._snapshots
        values = self.curves.add(step, number)
        seconds = time.perf_counter() - step.began
        self._account(step, seconds)
        self.curves.add_figure("step_time", seconds)
        snapshots.logged(step, number)
        went_wrong = self._check(step, number, values)
        if due or before is not None or (went_wrong and self._snapping):
            with session.schedule.timed():
                snapshots.weights(state, number)
                if before is not None:
                    snapshots.updates(before, state, number)
                if step.tier == FULL:
                    snapshots.gradients(step, number)
                    snapshots.activations(step, number, "train")
            self.snapshot_count += 1
            self._report_cost(number)
            if not self.curves.is_taken("overhead"):
                session.scalars.add({"overhead": session.schedule.share}, number)

    def _account(self, step: Step, seconds: float) -> None:
        """What a snapshot's step takes beyond a usual one, recompiles included, is the snapshot's."""
        schedule = self._session.schedule
        if step.first_run:
            schedule.set_aside(seconds)
            self._compile_seconds += seconds if step.tier == FULL else 0.0
        elif step.tier != FULL:
            usual = self._usual_seconds or seconds
            self._usual_seconds = min(0.9 * usual + 0.1 * seconds, 2 * usual)
        elif self._usual_seconds:
            schedule.charge(max(seconds - self._usual_seconds, 0.0))

    def _report_cost(self, number: int) -> None:
        self._session.writer.mark(marks.Cost(number, self._session.schedule.share, self._compile_seconds))

    def _check(self, step: Step, number: int, values: Mapping[str, Value]) -> bool:
        layers, norms, scaled = list[str](), np.empty(0), False
        for squares, tensor in step.aux.of(_aux_outputs.Squares):
            if squares not in self._groups:
                index = {path: i for i, path in enumerate(dict.fromkeys(squares.layers))}
                self._groups[squares] = list(index), np.array([index[p] for p in squares.layers], np.intp)
            layers, owners = self._groups[squares]
            norms, scaled = np.sqrt(np.bincount(owners, on_host(tensor))), squares.scaled
        beat = Beat(number, _loss_among(values), layers, norms, self.epoch, self.batch)
        # The gradients of a step that loss scaling skips are no measure of anything.
        if (norm := beat.norm) is not None and (not scaled or np.isfinite(norm)):
            self.curves.add_figure("gradient_norm", norm)
        forward, checked = None, False
        for scan, tensor in step.aux.of(_aux_outputs.FirstNonFinite):
            first, checked = int(on_host(tensor)), True
            forward = scan.layers[first] if first >= 0 else None
        return self._vitals.observe(beat, scaled=scaled, forward=forward, checked=checked)


def _loss_among(values: Mapping[str, Value]) -> float | None:
    """The entry "loss", or else the sum of those with that word in their names."""
    losses = [value for name, value in values.items() if is_loss(name)]
    if not losses:
        return None
    total = values.get("loss", sum(float(np.mean(loss)) for loss in losses if "loss" not in values))
    return total if type(total) is float else float(np.mean(total))

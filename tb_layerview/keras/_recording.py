"""One `fit`, `evaluate` or `predict` as the callback sees it, from its first batch to its end."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from tb_layerview._core import marks
from tb_layerview._events.storage import Location
from tb_layerview._recorder import active, traced_calls
from tb_layerview._recorder.caller import Caller
from tb_layerview._recorder.opening import open_run
from tb_layerview._session import resuming
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_monitor import StepMonitor, monitor_for
from tb_layerview.keras import _backends, _internals, _run_config, _sights, _step_tensors
from tb_layerview.keras._curves import Curves, numbers_in
from tb_layerview.keras._layers import Layers, tree_of
from tb_layerview.keras._settings import Settings
from tb_layerview.keras._stepper import FULL, TAPPED_KINDS, Step, Stepper, Whole
from tb_layerview.keras._stock_summaries import StockSummaries
from tb_layerview.keras._training import Training
from tb_layerview.keras._user_summaries import UserSummaries


@dataclass
class _Progress:
    run: str
    step: int


_recorded: weakref.WeakKeyDictionary[Any, dict[Location, _Progress]] = weakref.WeakKeyDictionary()
"""How far each model object has come in each `log_dir`."""


class Recording:
    def __init__(
        self,
        model: Any,
        settings: Settings,
        caller: Caller,
        steppers: dict[str, Stepper],
        epoch: int | None,
        epochs: int | None,
    ) -> None:
        """A `fit` runs from `epoch` up to `epochs`. In `evaluate` and `predict`, `epoch` is None."""
        self.model, self.caller = model, caller
        self._settings, self._steppers, self._fitting = settings, steppers, epoch is not None
        self._backend = _backends.current()
        options, iterations = settings.run, _run_config.iterations(model)
        known = _recorded.setdefault(model, {}).get(options.log_dir)
        evidence = resuming.Evidence((known.run, known.step) if known else None, iterations, epoch or 0)
        if known and not self._fitting:
            options = replace(options, request=resuming.Request("auto", None))
        found = functools.partial(_run_config.config, model, caller)
        self.session = open_run(options, evidence, found, trains=self._fitting, mirrors=False)
        start = self.session.start
        self._progress = _recorded[model][options.log_dir] = _Progress(start.segment.run, start.step)
        self._stock_summaries = StockSummaries(self.session, caller)
        self._user_summaries = UserSummaries(self.session, settings.every)
        self._monitor: StepMonitor | None = None
        self._training: Training | None = None
        self._epoch, self._epochs = epoch or 0, epochs
        self._epoch_length: int | None = None
        self._evaluation: Curves | None = None
        self._validation_values: dict[str, Any] | None = None
        self._pass_begins = self.stopped = False

        self.session.before_close.append(lambda: self._end(weights=False))
        active.push(self.session, caller.is_running)
        if self._fitting:
            self.session.writer.mark(marks.Iterations(start.step, iterations))

    def execute(self, mode: str, original: Any, arguments: Sequence[Any], obstacle: str | None) -> Any:
        """Takes the place of one call of Keras's step function, and returns what that would."""
        backend, session = self._backend, self.session
        obstacle = obstacle or backend.obstacle(self.model)
        if obstacle:
            return self._execute_whole(mode, original, arguments, obstacle)
        state, batches = backend.batches(self.model, mode, arguments)
        monitor = self._meet(mode, batches[0])
        stepper, results = self._stepper(mode, original, monitor.tree), []
        for count, batch in enumerate(batches, 1):
            with self._user_summaries.batch(stepper.summaries, self._split(mode)):
                if mode == "train" and self._training:
                    step = self._training.step(stepper, state, batch, ends_execution=count == len(batches))
                    self._progress.step = session.step
                else:
                    first, self._pass_begins = self._pass_begins, False
                    wanted = first and monitor.wants_evaluation(during_training=self._fitting)
                    step = stepper.run(state, batch, snapshot=wanted)
                    with session.guard("Cannot record a step"):
                        self._after_inference(mode, step, batch, monitor)
                        if first and self._fitting:
                            with monitor.inspecting():
                                sight = _sights.of_batch(batch, on_device=wanted)
                                monitor.evaluated(session.step, "validation", None, sight)
            state = step.state
            results.append(step.outputs)
        self._end_execution(mode)
        if mode == "predict" and len(results) > 1:
            results = [keras.tree.map_structure(lambda *parts: keras.ops.concatenate(parts), *results)]
        return backend.returned(results[-1], state)

    def _execute_whole(self, mode: str, original: Any, arguments: Sequence[Any], obstacle: str) -> Any:
        """Where steps cannot be run one by one, Keras's own function is watched from outside."""
        kinds = [kind for kind in TAPPED_KINDS if kind in self._settings.kinds]
        self.session.notes.missing(kinds or TAPPED_KINDS, f"{obstacle} Batch values are missing too.")
        state = self._backend.state_in(arguments)
        monitor = self._meet(mode, None)
        whole = Whole(original, arguments)
        if mode == "train" and self._training:
            self.session.step += self.model.steps_per_execution - 1
            step = self._training.step(whole, state, None, ends_execution=True)
            self._progress.step = self.session.step
        else:
            step = whole.run(state, None, snapshot=False)
            with self.session.guard("Cannot record a step"):
                self._after_inference(mode, step, None, monitor)
        self._end_execution(mode)
        return self._backend.returned(step.outputs, step.state)

    def _meet(self, mode: str, batch: Any) -> StepMonitor:
        """Finds the layers at the first batch, before it has changed anything."""
        if self._monitor is not None:
            return self._monitor
        session, settings = self.session, self._settings
        tree = ModelTree(Layers(), all_layers={"": self.model})
        with session.guard("Cannot find the model's layers"):
            if batch is not None and not _internals.is_built(self.model):
                self._backend.build(self.model, mode, batch)
            tree = tree_of(self.model, selection=settings.selection)
        curves = self._curves("train", session.step)
        monitor = self._monitor = monitor_for(session, tree, settings.kinds, curves.add_ours)
        if self._fitting:
            overlaps = self._backend.runs_ahead and _internals.waits_for_no_batch(
                self.caller.variable("callbacks")
            )
            self._training = Training(self.model, session, monitor, curves, self._epochs, overlaps=overlaps)
            self._training.epoch, self._training.epoch_length = self._epoch, self._epoch_length
            monitor.has_first_weights = bool(session.start.continues and session.step)
            if settings.write_graph and not session.start.continues:
                self._stock_summaries.graph(self.model)
        return monitor

    def _stepper(self, mode: str, original: Any, tree: ModelTree) -> Stepper:
        stepper, settings = self._steppers.get(mode), self._settings
        if stepper is None or stepper.model is not self.model or stepper.original is not original:
            windows = bool(settings.every) and (settings.every != 1 or self.model.steps_per_execution > 1)
            stepper = self._steppers[mode] = Stepper(
                self.model,
                mode,
                original,
                tree,
                self._backend,
                settings.kinds,
                windows,
                self.session.notes,
            )
        stepper.notes = self.session.notes
        return stepper

    def _curves(self, split: str, position: int) -> Curves:
        return Curves(self.session.scalars, self.session.notes, split, self._settings.every, position)

    def _split(self, mode: str) -> str:
        return "validation" if mode == "test" and self._fitting else mode

    def _after_inference(self, mode: str, step: Step, batch: Any, monitor: StepMonitor) -> None:
        session = self.session
        if mode == "test" and self._evaluation:
            self._evaluation.add(step, session.step)
        for entry in _step_tensors.logged(step, session.step):
            traced_calls.record(session, entry, session.step)
        if step.tier == FULL:
            activations = _step_tensors.activations(step, batch, monitor, session.notes)
            monitor.evaluated(session.step, self._split(mode), activations)

    def _end_execution(self, mode: str) -> None:
        if mode == "train":
            self._decide_to_stop()
        if mode == "test" and self._evaluation:
            with self.session.guard("Cannot record the scalars"):
                self._evaluation.end_execution(self.session.step)

    def _decide_to_stop(self) -> None:
        if self.session.should_stop():
            self.model.stop_training = self.stopped = True

    def begin_epoch(self, epoch: int, length: int | None) -> None:
        self.session.writer.mark(marks.EpochStart(self.session.step, epoch))
        self._epoch, self._epoch_length, self._validation_values = epoch, length, None
        if self._training:
            self._training.epoch, self._training.batch = epoch, 0
            self._training.epoch_length = length or self._training.epoch_length

    def end_epoch(self, epoch: int, logs: Mapping[str, Any], *, last: bool) -> None:
        if self._training:
            self._training.finish_step()
        values = numbers_in(logs, self.session.notes)
        by_split = {"train": self._training.curves.end_epoch() if self._training else {}}
        if self._validation_values is not None:
            by_split["validation"] = self._validation_values
        for name, value in values.items():
            validated = name.startswith("val_") and len(name) > 4
            by_split.setdefault("validation" if validated else "train", {})[
                name[4:] if validated else name
            ] = value
        for split, own in by_split.items():
            self.session.scalars.add(own, self.session.step, split, "epoch")
            self._stock_summaries.epoch(split, own, epoch)
        self.session.writer.mark(marks.EpochEnd(self.session.step, epoch))
        # Skipped steps leave the optimizer's count behind, so it is pinned afresh.
        self.session.writer.mark(marks.Iterations(self.session.step, _run_config.iterations(self.model)))
        if self._training:
            self._decide_to_stop()
            self._training.end_epoch(last=last or self.model.stop_training)

    def begin_pass(self, mode: str) -> None:
        if self._training:
            self._training.finish_step()
        self._pass_begins = True
        if mode == "test":
            self._evaluation = self._curves(self._split(mode), 0)

    def end_test(self, logs: Mapping[str, Any]) -> None:
        curves, self._evaluation = self._evaluation, None
        if curves:
            curves.write_point(self.session.step)
            self._validation_values = curves.end_epoch()
        if not self._fitting:
            values = {**(self._validation_values or {}), **numbers_in(logs, self.session.notes)}
            self.session.scalars.add(values, self.session.step, "test", "epoch")

    def interrupted(self) -> None:
        """A step has raised, and Keras will call no further hook."""
        with self.session.guard("Cannot record the end of the run"):
            self._end(weights=False)
        self.session.flush()

    def close(self, *, completed: bool) -> None:
        try:
            with self.session.guard("Cannot record the end of the run"):
                self._end(weights=completed)
        finally:
            self.session.close()

    def _end(self, *, weights: bool) -> None:
        if self._evaluation:
            self._evaluation.write_point(self.session.step)
        if self._training:
            self._training.end(weights=weights)

"""Runs a model's steps one batch at a time, tapped where that works and plain where it does not."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tb_layerview._core import paths
from tb_layerview._core.guard import attempt, cause_of
from tb_layerview._measuring import tracing
from tb_layerview._recorder import capture
from tb_layerview._session.session import Session
from tb_layerview.keras import _replay
from tb_layerview.keras._aux_collector import AuxCollector, numeric_outputs
from tb_layerview.keras._aux_outputs import AuxOutputs, Legend
from tb_layerview.keras._backends.base import Around, Backend, StepFunction
from tb_layerview.keras._taps import Taps
from tb_layerview.keras._walk import Anatomy, is_recurrent

PLAIN, LIGHT, FULL = "plain", "light", "full"
TAPPED_KINDS = ("gradients", "activations")


@dataclass
class Step:
    outputs: Any
    state: Any
    aux: AuxOutputs
    tier: str
    """PLAIN has no extras, LIGHT those of every step, and FULL a snapshot's too."""
    began: float
    first_run: bool
    """Whether this call compiled its function for the first time."""
    metrics: dict[int, Any] = field(default_factory=dict)
    relayed: dict[str, list[Any]] = field(default_factory=dict)
    """Outputs of layers inside control flow."""


class Stepper:
    """Outlives a `fit`, so that the next one with the same callback compiles nothing."""

    def __init__(
        self,
        model: Any,
        mode: str,
        original: Any,
        anatomy: Anatomy,
        backend: Backend,
        kinds: frozenset[str],
        windows: bool,
        session: Session,
    ) -> None:
        """`original` is Keras's own function. With `windows`, points span several batches."""
        self.model, self.original, self.session = model, original, session
        self._mode, self._anatomy, self._backend = mode, anatomy, backend
        self._kinds = kinds if mode == "train" else kinds - {"gradients"}
        self._windows = windows
        self.summaries = backend.summaries(model)
        self._legend = Legend()
        self._functions: dict[str, StepFunction] = {}
        self._proven: set[str] = set()
        self._broken: dict[str, str] = {}
        self._taps: Taps | None = None
        self._metrics: dict[int, Any] = {}
        self._relayed: dict[str, list[Any]] | None = None

    def run(self, state: Any, batch: Any, *, snapshot: bool) -> Step:
        """Raises only what the untapped step raises."""
        # Without host calls, `due` inside the step is true in the snapshot's function alone.
        differs = self._kinds.intersection(TAPPED_KINDS) or not self._backend.host_calls_work(self.model)
        tiers = [FULL] if snapshot and differs else []
        tiers += [LIGHT] if self._mode != "predict" else []
        failed: dict[str, str] = {}
        for tier in tiers:
            if tier in self._broken:
                self._report(tier)
                continue
            with attempt() as outcome:
                step = self._call(tier, state, batch)
            if outcome.error is None:
                break
            if not self._may_repeat(tier, outcome.error):
                raise outcome.error
            failed[tier] = cause_of(outcome.error)
        else:
            step = self._call(PLAIN, state, batch)
        # A plainer step has worked on the same batch, so the fault was in the taps.
        self._broken.update(failed)
        for tier in reversed(failed):
            self._report(tier)
        return step

    def _may_repeat(self, tier: str, error: Exception) -> bool:
        """Only a step that failed before it changed anything may be run again."""
        if tier not in self._functions:
            return True
        if not self._backend.traces and self._taps and self._taps.applied:
            return False
        text = f"{type(error).__name__} {error}".lower().replace("_", "")
        memory = any(sign in text for sign in ("memory", "resourceexhausted"))
        return memory or (tier not in self._proven and self._backend.is_compiled(self.model))

    def _report(self, tier: str) -> None:
        cause = self._broken[LIGHT if LIGHT in self._broken else tier]
        lost = " Batch values and the checks on every step are missing too." if LIGHT in self._broken else ""
        reason = f"the {self._mode} step cannot be tapped ({cause}).{lost}"
        if kinds := [kind for kind in TAPPED_KINDS if kind in self._kinds]:
            self.session.notes.missing(kinds, reason)
        elif self.session.guard.warn(reason.capitalize()):
            self.session.notes.add(reason.capitalize())

    def _call(self, tier: str, state: Any, batch: Any) -> Step:
        if tier not in self._functions:
            around = None if tier == PLAIN else self._around(tier == FULL)
            self._functions[tier] = self._backend.function(self.model, self._mode, self.original, around)
        relayed: dict[str, list[Any]] = {}
        self._relayed, began = relayed if tier == FULL else None, time.perf_counter()
        try:
            outputs, keyed, state = self._functions[tier](state, batch)
            tracing.await_host_calls()
            if tier == FULL:
                self._backend.await_relayed()
        finally:
            self._relayed = None
        first_run = tier not in self._proven and self._backend.is_compiled(self.model)
        self._proven.add(tier)
        aux = self._legend.explained(keyed)
        return Step(outputs, state, aux, tier, began, first_run, self._metrics, relayed)

    def _around(self, full: bool) -> Around:
        if self._taps is None:
            training, eager = self._mode == "train", not self._backend.traces
            self._taps = Taps(self.model, self._tapped_layers(), training=training, eager=eager)
        taps, backend = self._taps, self._backend
        host_calls = backend.host_calls_work(self.model)

        def around(run: Callable[[], Any], region: Any) -> tuple[Any, dict[str, Any]]:
            relays = full and backend.traces and host_calls
            taps.on_output = (lambda path, outputs: self._relay(path, outputs, region)) if relays else None
            taps.condense = None if full else backend.condenser(self.model)
            with taps.installed(), self.summaries.writer(), contextlib.ExitStack() as stack:
                logged = [] if host_calls else stack.enter_context(capture.capturing(full))
                outputs = run()
            aux = self._collect(
                AuxCollector(taps, self._anatomy, backend, region), taps, outputs, logged, full
            )
            taps.clear()
            return outputs, self._legend.keyed(aux)

        return around

    def _tapped_layers(self) -> dict[str, Any]:
        layers = self._anatomy.every_layer if "activations" in self._kinds else {}
        loops = {path for path, layer in layers.items() if is_recurrent(layer)}
        inside = {path for path in layers if loops.intersection(paths.lineage(paths.parent(path)))}
        for path in sorted(inside.intersection(self._anatomy.layers)):
            reason = "it runs once for each time step; the recurrent layer above has the outputs."
            self.session.notes.missing(["activations"], reason, path, warn=False)
        return {path: layer for path, layer in layers.items() if path not in inside}

    def _collect(
        self, collector: AuxCollector, taps: Taps, outputs: Any, logged: list[capture.Captured], full: bool
    ) -> list[tuple[Any, Any]]:
        guard, aux = self.session.guard, list[tuple[Any, Any]]()
        if self._mode != "predict":
            self._metrics.update((id(update.metric), update.metric) for update in taps.updates)
            with guard("Cannot record batch values"):
                aux += _replay.metric_outputs(taps, outputs, collector.reach, states=self._windows)
                aux += collector.held_losses(outputs)
                aux += collector.rates()
        if "gradients" in self._kinds:
            with guard("Cannot record the gradients"):
                taps.applied[:] = self._backend.over_replicas(self.model, taps.applied, full=full)
                aux += collector.gradients(full=full)
        if "activations" in self._kinds:
            with guard("Cannot record the activations"):
                aux += list(collector.first_non_finite(outputs, aux)) if self._mode == "train" else []
                aux += collector.activations() if full else []
        with guard("Cannot record what the step logged"):
            aux += collector.logged(logged)
        return aux

    def _relay(self, path: str, outputs: Any, region: Any) -> None:
        def receive(array: Any) -> None:
            if self._relayed is not None:
                self._relayed.setdefault(path, []).append(array)

        with self.session.guard("Cannot record the activations", path):
            for output in numeric_outputs(outputs)[:1] if path in self._anatomy.layers else ():
                if self._backend.reach(output, region) is None:
                    self._backend.relay(self._backend.dense(output), region, receive)


class Whole:
    """One call of Keras's own function, with the arguments that Keras gave."""

    def __init__(self, original: Any, arguments: Sequence[Any]) -> None:
        self._original, self._arguments = original, arguments

    def run(self, state: Any, batch: Any, *, snapshot: bool) -> Step:
        began, result = time.perf_counter(), self._original(*self._arguments)
        outputs, state = (result, None) if state is None else result
        return Step(outputs, state, AuxOutputs([]), PLAIN, began, first_run=False)

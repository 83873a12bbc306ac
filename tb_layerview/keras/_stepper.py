"""Runs a model's steps one batch at a time, tapped where that works and plain where it does not."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from tb_layerview._core import paths
from tb_layerview._core.guard import attempt, cause_of
from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS, TABLE
from tb_layerview._measuring import tracing
from tb_layerview._recorder import capture
from tb_layerview._session.notes import Notes
from tb_layerview._training.model_tree import ModelTree
from tb_layerview.keras import _backends, _replay, _set_up, _traces
from tb_layerview.keras._aux_collector import AuxCollector, numeric_outputs
from tb_layerview.keras._aux_outputs import AuxOutputs, Legend
from tb_layerview.keras._backends.base import ONE_TRACE, Around, StepFunction, Summaries
from tb_layerview.keras._layers import is_recurrent
from tb_layerview.keras._taps import Taps

PLAIN, LIGHT, FULL = "plain", "light", "full"
TAPPED_KINDS = tuple(name for name, kind in TABLE.items() if kind.inside_step)


@dataclass
class Step:
    outputs: Any
    state: Any
    aux: AuxOutputs
    tier: str
    """PLAIN has no auxiliary outputs, LIGHT those of every step, and FULL a snapshot's too."""
    began: float
    first_run: bool
    """Whether this call compiled its function, for the first time or for a new shape."""
    metrics: dict[int, Any] = field(default_factory=dict)
    relayed: dict[str, list[Any]] = field(default_factory=dict)
    """Outputs of layers inside control flow."""
    checks: float | None = 0.0
    """In seconds, as in the engine's `Timing`."""


class _CheckCost:
    """The seconds that the checks inside a step take."""

    def __init__(self) -> None:
        self.compiled = False
        self._timed = self._since = 0.0

    def __enter__(self) -> None:
        self._since = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._timed += time.perf_counter() - self._since

    def take(self) -> float | None:
        """Of the step that has just been run. Compiled checks cannot be timed."""
        timed, self._timed = self._timed, 0.0
        return None if self.compiled else timed


class _TraceMatters(Exception):
    """Another trace of the step would compute something else."""


class Stepper:
    """Outlives a `fit`, so that the next one with the same callback compiles nothing.

    If the trace matters, one function runs every step, and the model keeps it in the place of Keras's.
    """

    def __init__(
        self,
        model: Any,
        mode: str,
        original: Any,
        tree: ModelTree,
        kinds: frozenset[str],
        windows: bool,
        notes: Notes,
    ) -> None:
        """`original` is Keras's own function. With `windows`, points span several batches."""
        self.model, self.original, self.notes = model, original, notes
        self._mode, self._tree, self._backend = mode, tree, _backends.current()
        self._made_for = self._parts()
        self._kinds = kinds if mode == "train" else kinds - {GRADIENTS}
        self._windows = windows
        self.summaries = self._backend.summaries(model)
        self._legend, self._cost = Legend(), _CheckCost()
        self._functions: dict[str, StepFunction] = {}
        self._broken: dict[str, str] = {}
        self._taps: Taps | None = None
        self._tracing = self._traced = False
        self._shapes: dict[str, set[object]] = {FULL: set(), LIGHT: set(), PLAIN: set()}
        """Of the batches that each function has run on."""
        self._metrics: dict[int, Any] = {}
        self._relayed: dict[str, list[Any]] | None = None
        self._settings = _traces.FirstSettings(model)
        self._arguments: Any = None
        self._has_one_trace = False

    def __call__(self, *arguments: Any) -> Any:
        """As Keras's function, for calls that nobody watches."""
        state, batches = self._backend.batches(self.model, self._mode, arguments)
        results = []
        for batch in batches:
            outputs, _, state = self._untapped(state, batch)
            results.append(outputs)
        return self._backend.returned(self._mode, results, state)

    def is_for(self, model: Any, original: Any) -> bool:
        same = model is self.model and original in (self, self.original)
        return same and [*map(id, self._made_for)] == [*map(id, self._parts())]

    def _parts(self) -> list[Any]:
        """Those that a step looks up each time it runs. One that is traced looks up none."""
        traced = self._backend.traces and self._backend.is_compiled(self.model)
        return [] if traced else [getattr(self.model, "optimizer", None), *self.model.trainable_variables]

    def records_as(self, other: Stepper) -> bool:
        mine, theirs = ((x._kinds, x._windows, [*x._tree.layers, *x._tree.weights]) for x in (self, other))
        return mine == theirs

    def _untapped(self, state: Any, batch: Any) -> tuple[Any, dict[str, Any], Any]:
        step = self.run(state, batch, snapshot=False)
        return step.outputs, {}, step.state

    def run(self, state: Any, batch: Any, *, snapshot: bool) -> Step:
        """Raises only what the untapped step raises."""
        # Without host calls, `due` inside the step is true in the snapshot's function alone.
        differs = self._kinds.intersection(TAPPED_KINDS) or not self._backend.host_calls_work(self.model)
        tiers = [FULL] if (snapshot or self._has_one_trace) and differs else []
        tiers += [LIGHT] if self._mode != "predict" else []
        failed: dict[str, str] = {}
        for tier in tiers:
            if tier in self._broken:
                self._report(tier)
                continue
            unchanged = None
            self._tracing = False
            with attempt() as outcome:
                self._make(tier)
                if (tier == FULL and not self._has_one_trace) or not self._shapes[tier]:
                    optimizers = self._taps.optimizers.values() if self._taps else ()
                    unchanged = self._backend.watch_state(self.model, optimizers, state)
                step = self._call(tier, state, batch)
            if outcome.error is None:
                break
            if isinstance(outcome.error, _TraceMatters) and not self._is_traced_already():
                self._has_one_trace = True
                return self.run(state, batch, snapshot=snapshot)
            if not self._may_repeat(tier, outcome.error, unchanged):
                raise outcome.error
            failed[tier] = ONE_TRACE if isinstance(outcome.error, _TraceMatters) else cause_of(outcome.error)
        else:
            self._make(PLAIN)
            step = self._call(PLAIN, state, batch)
        # A plainer step has worked on the same batch, so the fault was in the taps.
        self._broken.update(failed)
        for tier in reversed(failed):
            self._report(tier)
        own, name = vars(self.model), f"{self._mode}_function"
        if self._has_one_trace and step.tier != PLAIN and own[name] is self.original:
            own[name] = self
        if step.tier == FULL and not snapshot:
            step.tier, step.aux, step.relayed = LIGHT, step.aux.of_every_step(), {}
        return step

    def needs_compile(self, batch: Any) -> bool:
        """Whether the snapshot's function has been compiled, but not for this batch."""
        shapes = self._shapes[FULL]
        return bool(shapes) and not self._has_one_trace and self._shape_of(batch) not in shapes

    def _is_traced_already(self) -> bool:
        return isinstance(self.original, Stepper) or self._backend.has_traced(self.original)

    def _shape_of(self, batch: Any) -> object:
        if not self._backend.compiles_each_shape(self.model):
            return None
        return tuple(tuple(getattr(x, "shape", ())) for x in keras.tree.flatten(batch))

    def _may_repeat(self, tier: str, error: Exception, unchanged: Callable[[], bool] | None) -> bool:
        """A step that may have changed any state is never run again: its error is the user's."""
        if tier not in self._functions or self._tracing:
            return True
        text = f"{type(error).__name__} {error}".lower().replace("_", "")
        memory = any(sign in text for sign in ("memory", "resourceexhausted"))
        compiling = not self._shapes[tier] and self._backend.is_compiled(self.model)
        with self.notes.guard("Cannot tell whether a failed step has changed the model"):
            return (memory or compiling) and unchanged is not None and unchanged()
        return False

    def _report(self, tier: str) -> None:
        cause = self._broken[LIGHT if LIGHT in self._broken else tier]
        lost = " Batch values and the checks on every step are missing too." if LIGHT in self._broken else ""
        reason = f"{self._mode} step cannot be tapped ({cause}).{lost}"
        if kinds := [kind for kind in TAPPED_KINDS if kind in self._kinds]:
            self.notes.missing(kinds, f"the {reason}")
        else:
            self.notes.warn(f"The {reason}")

    def _make(self, tier: str) -> None:
        if tier == PLAIN and isinstance(self.original, Stepper):
            self._functions[tier] = self.original._untapped
        if tier not in self._functions:
            around = None if tier == PLAIN else self._around(tier == FULL)
            make = self._backend.function
            self._functions[tier] = make(self.model, self._mode, self.original, around, snapshot=tier == FULL)

    def _call(self, tier: str, state: Any, batch: Any) -> Step:
        relayed: dict[str, list[Any]] = {}
        self._relayed, began = relayed if tier == FULL else None, time.perf_counter()
        self._arguments = state, batch
        try:
            outputs, keyed, state = self._functions[tier](state, batch)
            if tier == FULL:
                self._backend.await_step(state)
            tracing.await_host_calls()
        finally:
            self._relayed = self._arguments = None
        shape, traced, self._traced = self._shape_of(batch), self._traced, False
        first_run = traced or (shape not in self._shapes[tier] and self._backend.is_compiled(self.model))
        self._shapes[tier].add(shape)
        aux = self._legend.explained(keyed)
        return Step(outputs, state, aux, tier, began, first_run, self._metrics, relayed, self._cost.take())

    def _around(self, full: bool) -> Around:
        if self._taps is None:
            training, eager = self._mode == "train", not self._backend.traces
            real = self._backend.is_real_call
            self._taps = Taps(self.model, self._tapped_layers(), real, training=training, eager=eager)
        taps, backend = self._taps, self._backend
        host_calls = backend.host_calls_work(self.model)
        relays = full and backend.traces and host_calls
        flags = self._mode == "train"
        flags_late = backend.traces_taps(self.model)

        def around(run: Callable[[], Any], region: Any) -> tuple[Any, dict[str, Any]]:
            collector = AuxCollector(taps, self._tree, backend, region)

            def on_output(path: str, outputs: Any) -> None:
                with self._cost, self.notes.guard("Cannot record the activations", path):
                    if flags:
                        collector.flag(path, outputs)
                    if relays:
                        self._relay(path, outputs, region)

            taps.on_output, taps.keeps_outputs = None if flags_late else on_output, full or flags_late
            self._tracing = self._traced = region is not None
            try:
                with (
                    taps.installed(inspects=full and not flags_late),
                    self.summaries.writer(),
                    contextlib.ExitStack() as stack,
                ):
                    logged = [] if host_calls else stack.enter_context(capture.capturing(full))
                    outputs = run() if region is None else self._trace(run, region, FULL if full else LIGHT)
                with self._cost:
                    aux = self._collect(collector, taps, outputs, logged, full)
            finally:
                taps.clear()
            self._cost.compiled |= self._tracing
            self._tracing = False
            return outputs, self._legend.keyed(aux)

        return around

    def _trace(self, run: Callable[[], Any], region: Any, tier: str) -> Any:
        if self._has_one_trace:
            return run()
        shapes = keras.tree.map_structure(lambda x: str(getattr(x, "shape", "")), self._arguments)
        with self._settings.restored(tier, repr(shapes)):
            if self._shapes[FULL] or self._shapes[LIGHT]:
                return run()
            with _traces.SideEffects(self.model) as effects, self._backend.new_variables() as made:
                outputs = run()
            # Variables that a trace makes get their values only if it succeeds. The next one is judged.
            if not made and (effects.found() or self._backend.has_random_stream(self.model, region)):
                effects.undo()
                raise _TraceMatters
            return outputs

    def _tapped_layers(self) -> dict[str, Any]:
        layers = {p: x for p, x in self._tree.all_layers.items() if p and ACTIVATIONS in self._kinds}
        loops = {path for path, layer in layers.items() if is_recurrent(layer)}
        inside = {path for path in layers if loops.intersection(paths.lineage(paths.parent(path)))}
        for path in sorted(inside.intersection(self._tree.layers)):
            reason = "it runs once for each time step; the recurrent layer above has the outputs."
            self.notes.missing([ACTIVATIONS], reason, path, warn=False)
        return {path: layer for path, layer in layers.items() if path not in inside}

    def _collect(
        self, collector: AuxCollector, taps: Taps, outputs: Any, logged: list[capture.Captured], full: bool
    ) -> list[tuple[Any, Any]]:
        guard, aux = self.notes.guard, list[tuple[Any, Any]]()
        if self._mode != "predict":
            self._metrics.update((id(update.metric), update.metric) for update in taps.updates)
            with guard("Cannot record batch values"):
                aux += _replay.metric_outputs(taps, outputs, collector.reach, states=self._windows)
                aux += collector.held_losses(outputs)
                aux += collector.rates()
        if GRADIENTS in self._kinds:
            with guard("Cannot record the gradients"):
                taps.applied[:] = self._backend.over_replicas(self.model, taps.applied, full=full)
                aux += collector.gradients(full=full)
        if ACTIVATIONS in self._kinds:
            with guard("Cannot record the activations"):
                for path, result in () if taps.on_output or self._mode != "train" else taps.outputs:
                    collector.flag(path, result)
                aux += collector.flags()
                aux += collector.activations() if full else []
        if full:
            with guard("Cannot inspect the set-up"):
                aux += _set_up.entries(taps, self._tree, collector.reach, training=self._mode == "train")
        with guard("Cannot record what the step logged"):
            aux += collector.logged(logged)
        return aux

    def _relay(self, path: str, outputs: Any, region: Any) -> None:
        def receive(array: Any) -> None:
            if self._relayed is not None:
                self._relayed.setdefault(path, []).append(array)

        for output in numeric_outputs(outputs)[:1] if path in self._tree.layers else ():
            if self._backend.reach(output, region) is None:
                self._backend.relay(self._backend.dense(output), region, receive)


class Whole:
    """One call of Keras's own function, with the arguments that Keras gave."""

    def __init__(self, original: Any, arguments: Sequence[Any]) -> None:
        self._original, self._arguments, self.summaries = original, arguments, Summaries()

    def needs_compile(self, batch: Any) -> bool:
        return False

    def run(self, state: Any, batch: Any, *, snapshot: bool) -> Step:
        began, result = time.perf_counter(), self._original(*self._arguments)
        tracing.await_host_calls()
        outputs, state = (result, None) if state is None else result
        return Step(outputs, state, AuxOutputs([]), PLAIN, began, first_run=False)

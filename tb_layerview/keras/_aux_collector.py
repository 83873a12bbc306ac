"""Turns what the taps collected into extras, at the end of the step and still inside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from tb_layerview._core import paths
from tb_layerview._measuring.dispatch import adapter_for
from tb_layerview._recorder.capture import Captured
from tb_layerview.keras import _aux_outputs, _internals
from tb_layerview.keras._backends.base import Backend
from tb_layerview.keras._replay import flat_logs
from tb_layerview.keras._taps import Taps
from tb_layerview.keras._walk import Anatomy

Entries = Iterator[tuple[Any, Any]]


def numeric_outputs(outputs: Any) -> list[Any]:
    """The tensors of real numbers among a layer's outputs."""
    leaves = [outputs] if ops.is_tensor(outputs) else keras.tree.flatten(outputs)
    return [x for x in leaves if ops.is_tensor(x) and (adapter := adapter_for(x)) and adapter.is_real(x)]


def is_loss(name: str) -> bool:
    return "loss" in name.lower()


class AuxCollector:
    def __init__(self, taps: Taps, anatomy: Anatomy, backend: Backend, region: Any) -> None:
        self._taps = taps
        self._anatomy = anatomy
        self._backend = backend
        self._region = region

    def reach(self, tensor: Any) -> Any:
        return self._backend.reach(tensor, self._region)

    def held_losses(self, logs: Any) -> Entries:
        if not self._taps.losses:
            return
        taken = flat_logs(logs)
        calls, seen = Counter(name for name, _, _ in self._taps.losses), Counter[str]()
        for name, value, prediction in self._taps.losses:
            label = f"{name}/{seen[name]}" if calls[name] > 1 else name
            seen[name] += 1
            if name not in taken and (value := self.reach(value)) is not None:
                batch = next((self.reach(x) for x in numeric_outputs(prediction) if len(x.shape)), None)
                size = 1 if batch is None else ops.shape(batch)[0]
                pair = [ops.mean(ops.cast(value, "float32")), ops.cast(size, "float32")]
                yield _aux_outputs.HeldLoss(label), ops.stack(pair)

    def rates(self) -> Entries:
        rates = {name: self.reach(rate) for applied in self._taps.applied for name, rate in applied.rates}
        for name, rate in rates.items():
            if rate is not None:
                several = len(rates) > 1 or sum(o.built for o in self._taps.optimizers.values()) > 1
                yield _aux_outputs.LearningRate(f"learning_rate/{name}" if several else "learning_rate"), rate

    def gradients(self, *, full: bool) -> Entries:
        found: dict[str, tuple[Any, Any]] = {}
        for applied in self._taps.applied:
            for gradient, variable in zip(applied.gradients, applied.variables, strict=False):
                path = self._anatomy.path_of.get(id(variable))
                if gradient is None or path is None or _internals.is_overwritten(variable):
                    continue
                if (reached := self.reach(gradient)) is None:
                    yield _aux_outputs.Unreachable("gradients", None), ops.zeros(())
                else:
                    found[path] = (self._backend.dense(reached), applied.scale)
        if not found:
            return
        finished = {path: i for i, (path, _) in enumerate(self._taps.outputs)}
        order = sorted(found, key=lambda path: finished.get(paths.parent(path), len(finished)))
        scaled = any(scale is not None for _, scale in found.values())
        squares = self._backend.squares([found[path][0] for path in order])
        if scaled:
            scales = [ops.ones(()) if found[path][1] is None else found[path][1] for path in order]
            squares = squares / ops.square(ops.cast(ops.stack(scales), "float32"))
        yield _aux_outputs.Squares(tuple(map(paths.parent, order)), scaled), squares
        for path, (gradient, scale) in found.items() if full else ():
            if path in self._anatomy.weights:
                yield _aux_outputs.Gradient(path), gradient if scale is None else ops.divide(gradient, scale)

    def first_non_finite(self, logs: Any, aux: Sequence[tuple[Any, Any]]) -> Entries:
        """The layers' outputs are scanned only on a step whose loss or gradients went wrong."""
        signs = [x for name, x in flat_logs(logs).items() if is_loss(name) and numeric_outputs(x)]
        signs += [
            x for meaning, x in aux if isinstance(meaning, (_aux_outputs.Squares, _aux_outputs.HeldLoss))
        ]
        if not (signs := [x for x in signs if ops.is_tensor(x)]):
            return
        healthy = self._backend.all_finite(signs)
        if not self._backend.traces and healthy:
            return
        outputs = [
            (path, self._backend.dense(reached))
            for path, result in self._taps.outputs
            for x in numeric_outputs(result)
            if "float" in str(x.dtype) and (reached := self.reach(x)) is not None
        ]

        def scan() -> Any:
            bad = ops.stack([ops.logical_not(ops.all(ops.isfinite(x))) for _, x in outputs])
            return ops.cast(ops.where(ops.any(bad), ops.argmax(ops.cast(bad, "int32")), -1), "int32")

        if outputs:
            index = ops.cond(healthy, lambda: ops.convert_to_tensor(-1, "int32"), scan)
            yield _aux_outputs.FirstNonFinite(tuple(path for path, _ in outputs)), index

    def activations(self) -> Entries:
        calls = Counter[str]()
        for path, result in self._taps.outputs:
            if path not in self._anatomy.layers:
                continue
            for i, output in enumerate(numeric_outputs(result)):
                if (reached := self.reach(output)) is None:
                    yield _aux_outputs.Unreachable("activations", path), ops.zeros(())
                    continue
                yield _aux_outputs.Activation(path, calls[path], i, False), self._backend.dense(reached)
                mask = _internals.mask_of(output)
                if ops.is_tensor(mask) and (mask := self.reach(mask)) is not None:
                    yield _aux_outputs.Activation(path, calls[path], i, True), ops.cast(mask, "bool")
            calls[path] += 1

    def logged(self, captured: Sequence[Captured]) -> Entries:
        for number, entry in enumerate(captured):
            step = [] if entry.step is None else [(None, entry.step)]
            for name, value in [*entry.values.items(), *step]:
                yield _aux_outputs.Logged(number, entry.kind, entry.split, name), ops.convert_to_tensor(value)

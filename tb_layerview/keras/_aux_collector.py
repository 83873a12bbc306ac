"""Turns what the taps collected into auxiliary outputs, at the end of the step and still inside it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from tb_layerview._core import paths
from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS
from tb_layerview._measuring.dispatch import as_real, is_numeric
from tb_layerview._recorder.capture import Captured
from tb_layerview._training.model_tree import ModelTree
from tb_layerview.keras import _aux_outputs, _internals
from tb_layerview.keras._backends.base import Backend
from tb_layerview.keras._replay import flat_logs
from tb_layerview.keras._taps import Taps

Entries = Iterator[tuple[Any, Any]]
_MOST_WHOLE = 2**15


def numeric_outputs(outputs: Any) -> list[Any]:
    """The tensors of numbers among a layer's outputs."""
    leaves = [outputs] if ops.is_tensor(outputs) else keras.tree.flatten(outputs)
    return [x for x in leaves if ops.is_tensor(x) and is_numeric(x)]


def _names_in(outputs: Any) -> dict[int, str]:
    """The keys or field names of a layer's outputs, by the `id` of each output."""
    named = outputs._asdict() if hasattr(outputs, "_fields") else outputs
    return {id(x): str(name) for name, x in named.items()} if isinstance(named, Mapping) else {}


def _smallest(tensors: Sequence[Any]) -> dict[int, int]:
    """The smallest, up to `_MOST_WHOLE` elements in all, as sizes by position. The host takes their norms."""
    sizes = sorted((math.prod(n or 0 for n in tensor.shape), i) for i, tensor in enumerate(tensors))
    totals = itertools.accumulate(size for size, _ in sizes)
    return {i: size for (size, i), total in zip(sizes, totals, strict=True) if size and total <= _MOST_WHOLE}


class AuxCollector:
    def __init__(self, taps: Taps, tree: ModelTree, backend: Backend, region: Any) -> None:
        self._taps = taps
        self._tree = tree
        self._backend = backend
        self._region = region
        self._model = tree.all_layers[tree.root]
        self._flags: list[tuple[str, Any]] = []
        self._flagged: Any = None
        self._order: dict[str, int] = {}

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
        found = {
            name: (self.reach(x), applied) for applied in self._taps.applied for name, x in applied.rates
        }
        several = len(found) > 1 or sum(o.built for o in self._taps.optimizers.values()) > 1
        for name, (rate, applied) in found.items():
            if rate is not None and several:
                owners = (paths.parent(self._tree.path_of.get(id(v), "")) for v in applied.variables)
                yield _aux_outputs.LearningRate(name, paths.common(owners)), rate
            elif rate is not None:
                yield _aux_outputs.LearningRate(), rate

    def gradients(self, *, full: bool) -> Entries:
        found: dict[str, tuple[Any, Any]] = {}
        for applied in self._taps.applied:
            for gradient, variable in zip(applied.gradients, applied.variables, strict=False):
                path = self._tree.path_of.get(id(variable))
                if gradient is None or path is None or _internals.is_overwritten(variable):
                    continue
                if (reached := self.reach(gradient)) is None:
                    yield _aux_outputs.Unreachable(GRADIENTS, None), ops.zeros(())
                else:
                    found[path] = (as_real(self._backend.dense(reached)), applied.scale)
        if not found:
            return
        order = tuple(sorted(found, key=lambda path: self._order.get(paths.parent(path), len(self._order))))
        whole = _smallest(
            [found[p][0] for p in order] if self._backend.compiles_each_norm(self._model) else []
        )
        skips = any(applied.skips for applied in self._taps.applied)
        vector = self._norms([found[path] for path in order], whole)
        yield _aux_outputs.Norms(order, skips, tuple(whole.items())), vector
        for path, (gradient, scale) in found.items() if full else ():
            if path in self._tree.weights:
                yield _aux_outputs.Gradient(path), gradient if scale is None else ops.divide(gradient, scale)

    def _norms(self, scaled: list[tuple[Any, Any]], whole: Collection[int]) -> Any:
        """As `Norms` has them, from pairs of a gradient and its loss scale."""
        parts = []
        if normed := [pair for i, pair in enumerate(scaled) if i not in whole]:
            norms = self._backend.norms(self._model, [gradient for gradient, _ in normed])
            if any(scale is not None for _, scale in normed):
                scales = ops.stack([ops.ones(()) if scale is None else scale for _, scale in normed])
                norms = ops.divide(ops.cast(norms, "float32"), ops.cast(scales, "float32"))
            parts.append(norms)
        for gradient, scale in (scaled[i] for i in whole):
            flat = ops.cast(ops.reshape(gradient, [-1]), "float32")
            parts.append(flat if scale is None else flat / ops.cast(scale, "float32"))
        return ops.concatenate(parts) if whole else parts[0]

    def flag(self, path: str, result: Any) -> None:
        """Reduces a layer's outputs where they are made, so that none is kept alive for it."""
        self._order.setdefault(path, len(self._order))
        for output in numeric_outputs(result):
            # A block returns the very tensor that its last layer did.
            if "float" in str(output.dtype) and output is not self._flagged:
                self._flagged = output
                if (reached := self.reach(output)) is not None:
                    flag = self._backend.finite_flag(self._model, self._backend.dense(reached))
                    self._flags += [] if flag is None else [(path, flag)]

    def flags(self) -> Entries:
        reached = [(path, x) for path, flag in self._flags if (x := self.reach(flag)) is not None]
        if reached:
            layers, flags = zip(*reached, strict=True)
            yield _aux_outputs.Flags(layers), self._backend.stack(flags)

    def activations(self) -> Entries:
        calls = Counter[str]()
        for path, result in self._taps.outputs:
            if path not in self._tree.layers:
                continue
            names = _names_in(result)
            for i, output in enumerate(numeric_outputs(result)):
                place = path, calls[path], i, names.get(id(output), "")
                if (reached := self.reach(output)) is None:
                    yield _aux_outputs.Unreachable(ACTIVATIONS, path), ops.zeros(())
                    continue
                yield _aux_outputs.Activation(*place, False), self._backend.dense(reached)
                mask = self._taps.masks.get(id(output))
                if mask is None or len(output.shape) != 3 or tuple(mask.shape) != tuple(output.shape)[:2]:
                    mask = _internals.mask_of(output)
                if ops.is_tensor(mask) and (mask := self.reach(mask)) is not None:
                    yield _aux_outputs.Activation(*place, True), ops.cast(mask, "bool")
            calls[path] += 1

    def logged(self, captured: Sequence[Captured]) -> Entries:
        for number, entry in enumerate(captured):
            step = [] if entry.step is None else [(None, entry.step)]
            for name, value in [*entry.values.items(), *step]:
                yield _aux_outputs.Logged(number, entry.kind, entry.split, name), ops.convert_to_tensor(value)

"""Module hooks that show a listener each output of a training pass, eager or compiled."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Protocol

import torch
from torch import nn

from tb_layerview.torch import _internals, _walk
from tb_layerview.torch._checks import has_witness, witness

MOST_OUTPUTS = 8
_HARMLESS = (nn.Dropout, nn.Identity, nn.Flatten, nn.ReLU, nn.Sequential)
"""Modules that cannot turn finite values into others, and need no check of their own."""


class Listener(Protocol):
    def pass_begins(self) -> None: ...
    def pass_ends(self, outputs: list[Any]) -> None: ...

    def output(self, tap: Tap, index: int, tensor: Any) -> None:
        """While the taps are armed, for each tensor that a module returns."""

    def witness(self, tap: Tap, value: Any) -> None:
        """On every step: a number that is as finite as a module's first output."""


class Taps:
    def __init__(self, root: Any, listener: Listener) -> None:
        self.root = root
        self.listener = listener
        self.armed = False
        """torch.compile guards on this, so it makes two graphs in all."""
        self.in_pass = False
        """Within a training pass, parts that run without gradients belong to it too."""
        self._handles: list[tuple[Any, Any]] = []

    def attach(self, layers: dict[str, Any]) -> list[str]:
        """Returns the paths of the modules that take no hooks."""
        scripted = [path for path, module in layers.items() if isinstance(module, torch.jit.ScriptModule)]
        for path, module in layers.items():
            if path not in scripted:
                self._keep(module, module.register_forward_hook(Tap(self, module, path)))
        if not isinstance(self.root, torch.jit.ScriptModule):
            self._keep(self.root, self.root.register_forward_pre_hook(_Entry(self)))
            self._keep(self.root, self.root.register_forward_hook(_Exit(self), always_call=True))
        return scripted

    def remove(self) -> None:
        while self._handles:
            module, handle = self._handles.pop()
            handle.remove()
            _internals.hide_hooks(module)

    def _keep(self, module: Any, handle: Any) -> None:
        self._handles.append((module, handle))
        _internals.hide_hooks(module)


class Tap(_internals.Hook):
    def __init__(self, taps: Taps, module: Any, path: str) -> None:
        self.taps = taps
        self.module = module
        self.path = path
        self.function = _walk.activation_of(module)
        self.axis = _walk.unit_axis(module)
        self.checked = type(module) not in _HARMLESS
        number = next(_numbers)
        _taps[number] = self
        # As a tensor it is an input of the graph, so blocks that are compiled alike share one.
        self.number = torch.tensor(number, device="cpu")

    def __call__(self, module: Any, args: Any, output: Any) -> None:
        taps = self.taps
        training = taps.in_pass or (torch.is_grad_enabled() and (module.training or taps.root.training))
        if not training or module is not self.module:
            return
        if not torch.compiler.is_compiling():
            _show(self, output)
        elif not _is_exporting():
            # An operator of our own stays in the graph, so nothing breaks it.
            tensors = tensors_in(output)
            if self.checked and tensors and has_witness(tensors[0]):
                _OBSERVE(witness(tensors[0]), self.number, -1)
            if taps.armed:
                for index, tensor in enumerate(tensors):
                    _OBSERVE(tensor.detach(), self.number, index)


class _Entry(_internals.Hook):
    def __init__(self, taps: Taps) -> None:
        self.taps = taps

    def __call__(self, module: Any, args: Any) -> None:
        if module is self.taps.root and module.training and torch.is_grad_enabled():
            self.taps.in_pass = True
            if not torch.compiler.is_compiling():
                _begin(self.taps)


class _Exit(_internals.Hook):
    def __init__(self, taps: Taps) -> None:
        self.taps = taps

    def __call__(self, module: Any, args: Any, output: Any) -> None:
        if module is self.taps.root and self.taps.in_pass:
            self.taps.in_pass = False
            if not torch.compiler.is_compiling():
                _end(self.taps, output)


def tensors_in(output: Any) -> list[Any]:
    """The first few real, dense tensors of what a module returns."""
    if isinstance(output, torch.Tensor):
        plain = output.layout == torch.strided and not output.is_nested and not output.is_complex()
        return [output] if plain else []
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, nn.utils.rnn.PackedSequence):
        return [output.data]
    found = []
    if isinstance(output, (tuple, list)):
        for part in output[:MOST_OUTPUTS]:
            found += tensors_in(part)
    return found[:MOST_OUTPUTS]


def _is_exporting() -> bool:
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def _is_real_pass() -> bool:
    # Activation checkpointing runs modules again during the backward pass.
    return _internals.backward_pass() < 0 and not _internals.is_transforming() and not torch.jit.is_tracing()


def _show_eagerly(tap: Tap, output: Any) -> None:
    if not (tap.checked or tap.taps.armed) or not _is_real_pass():
        return
    tensors = tensors_in(output)
    if tap.checked and tensors and has_witness(tensors[0]):
        tap.taps.listener.witness(tap, witness(tensors[0]))
    if tap.taps.armed:
        for index, tensor in enumerate(tensors):
            tap.taps.listener.output(tap, index, tensor.detach())


def _begin_eagerly(taps: Taps) -> None:
    if _is_real_pass():
        taps.listener.pass_begins()


def _end_eagerly(taps: Taps, output: Any) -> None:
    if _is_real_pass():
        taps.listener.pass_ends(tensors_in(output))


def _observe(tensor: Any, number: Any, index: int) -> None:
    """Runs inside a compiled graph. The index of a witness is -1."""
    tap = _taps.get(int(number))
    if tap is None or not _is_real_pass():
        return
    if index < 0:
        tap.taps.listener.witness(tap, tensor.clone())  # The graph reuses its buffers.
    else:
        tap.taps.listener.output(tap, index, tensor)


_numbers = itertools.count()
_taps: weakref.WeakValueDictionary[int, Tap] = weakref.WeakValueDictionary()

_show, _begin, _end = map(torch.compiler.disable, (_show_eagerly, _begin_eagerly, _end_eagerly))
for _hook in (Tap, _Entry, _Exit):
    _internals.compile_only_inline(_hook.__call__)

_library = torch.library.Library("tb_layerview", "DEF")
_library.define(
    "observe(Tensor tensor, Tensor number, int index) -> ()",
    # The replay of a CUDA graph would skip it.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
_library.impl("observe", torch.compiler.disable(_observe), "CompositeExplicitAutograd")
torch.library.register_fake("tb_layerview::observe", lambda tensor, number, index: None, lib=_library)
_OBSERVE = torch.fx.node.has_side_effect(torch.ops.tb_layerview.observe.default)

"""What is kept on every step: gradient norms, and witnesses that tell where a NaN or Inf began."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._core import paths
from tb_layerview.torch import _internals

_MOST_WITNESSES = 4096
_SMALL = 2**17
_STRETCH = 2**20
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def to_host(numbers: Sequence[Any]) -> NDArray[np.float64]:
    """Tensors of one element each, in one copy."""
    if not numbers:
        return np.empty(0)
    if len({number.device for number in numbers}) > 1:
        numbers = [number.cpu() for number in numbers]
    return np.asarray(torch.stack(list(numbers)).cpu().double().numpy())


def norms(gradients: Sequence[Any]) -> list[Any]:
    """The L2 norm of each, left on its device."""
    return _internals.norms([_condensed(_plain(gradient)) for gradient in gradients])


def layer_norms(gradients: Mapping[str, Any]) -> tuple[list[str], NDArray[np.float64]]:
    """The layers that own these gradients, and the norm for each."""
    if not gradients:
        return [], np.empty(0)
    tensors = [_plain(gradient) for gradient in gradients.values()]
    found = to_host(norms(tensors))
    for i in np.flatnonzero(np.isinf(found)):
        # The squares of finite values may have overflowed.
        top = tensors[i].abs().max()
        found[i] = float(top) * float((tensors[i] / top).norm()) if top.isfinite() else math.inf
    layers: dict[str, float] = {}
    for path, norm in zip(gradients, found.tolist(), strict=True):
        layer = paths.parent(path)
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    return list(layers), np.array(list(layers.values()))


def _condensed(tensor: Any) -> Any:
    """A tensor of the same norm. On a CPU, `dot` is twice as fast, and in stretches it is more exact."""
    if tensor.numel() <= _SMALL or not tensor.is_cpu:
        return tensor
    return torch.stack([part.dot(part) for part in tensor.reshape(-1).split(_STRETCH)]).sqrt()


def witness(tensor: Any) -> Any:
    """One number that is finite exactly if all elements are. A sum will not always do, as it overflows."""
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        return tensor.abs().max()  # A subclass such as DTensor may lack the quicker operations.
    readable = tensor.is_cpu and not torch.compiler.is_compiling() and not _internals.is_transforming()
    if readable and math.isfinite(total := tensor.sum()):
        return total
    low, high = torch.aminmax(tensor)
    return torch.maximum(high, -low)


def has_witness(tensor: Any) -> bool:
    return tensor.dtype in _FLOATS and tensor.layout == torch.strided and tensor.numel() > 0


def _plain(gradient: Any) -> Any:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    if gradient.requires_grad:
        gradient = gradient.detach()
    if gradient.is_complex():
        return gradient.abs()
    return gradient.float() if gradient.element_size() < 4 else gradient


class Witnesses:
    """Witnesses by layer, in the order of their arrival. They stay on the device until asked for."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any]] = []
        self._limit = _MOST_WITNESSES

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, path: str, value: Any) -> None:
        self._entries.append((path, value))
        if len(self._entries) > self._limit:
            broken = set(self.broken())
            self._entries = [(p, value.new_full((), math.nan if p in broken else 0.0)) for p in self.order()]
            self._limit = _MOST_WITNESSES + len(self._entries)

    def order(self) -> list[str]:
        return list(dict.fromkeys(path for path, _ in self._entries))

    def broken(self) -> list[str]:
        """The layers with a witness that is not finite, the earliest first."""
        finite = np.isfinite(to_host([value for _, value in self._entries]))
        return [self._entries[i][0] for i in np.flatnonzero(~finite)]


class Trail:
    """The witnesses of one step."""

    def __init__(self) -> None:
        self.forward = Witnesses()
        self.output_gradients = Witnesses()
        self.backward = Witnesses()

    def first_backward(self, layers: Sequence[str]) -> str | None:
        """Of the layers whose gradient arrived broken, the one that ran last."""
        ranks = {path: i for i, path in enumerate(self.forward.order() or layers)}

        def rank(layer: str) -> int:
            # A module that holds weights for its parent is never called itself.
            return next((ranks[path] for path in paths.lineage(layer) if path in ranks), -1)

        return max(self.backward.broken(), key=rank, default=None)


class Checks:
    """Looks at gradients as they arrive: by the optimizer's turn, clipping has spread one NaN to all."""

    def __init__(self) -> None:
        self.trail = Trail()
        self._handles: list[Any] = []

    def follow_parameters(self, parameters: Mapping[str, Any]) -> None:
        """One parameter tells of its layer, so the smallest is used."""
        smallest: dict[str, Any] = {}
        for path, parameter in parameters.items():
            layer = paths.parent(path)
            if parameter.requires_grad and parameter.numel() <= smallest.get(layer, parameter).numel():
                smallest[layer] = parameter
        self.remove()
        for layer, parameter in smallest.items():
            hook = torch.utils.hooks.unserializable_hook(functools.partial(self._arrived, layer))
            self._handles.append(parameter.register_hook(hook))

    def follow_outputs(self, outputs: Sequence[Any]) -> None:
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(functools.partial(self._arrived, None))

    def take(self) -> Trail:
        trail, self.trail = self.trail, Trail()
        return trail

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _arrived(self, layer: str | None, gradient: Any) -> None:
        if (
            type(gradient) is not torch.Tensor
            or torch.compiler.is_compiling()
            or _internals.is_transforming()
        ):
            return
        if has_witness(gradient):
            witnesses = self.trail.output_gradients if layer is None else self.trail.backward
            witnesses.add(layer or "", witness(gradient))

"""Finds a module's children and weights, and gives each its path."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tb_layerview._core import limits, paths
from tb_layerview._core.paths import PathFilter
from tb_layerview._core.tree import Node
from tb_layerview.torch import _internals

_FUNCTIONS = {
    nn.ReLU6: "relu6",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    nn.Softplus: "softplus",
    nn.Hardswish: "hard_swish",
    nn.Sigmoid: "sigmoid",
    nn.Hardsigmoid: "hard_sigmoid",
    nn.Tanh: "tanh",
    nn.Softsign: "softsign",
    nn.SELU: "selu",
    nn.Softmax: "softmax",
}
_CHANNELS_FIRST = ("Conv", "BatchNorm", "SyncBatchNorm", "InstanceNorm", "GroupNorm")


@dataclass
class Anatomy:
    """By path and in model order. A shared thing is under its first path."""

    nodes: dict[str, Node] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    """All of them. The other fields hold what the filter admits."""
    built: bool = True
    """False while a lazy module waits for its first batch."""


def walk(model: Any, prefix: str, selection: PathFilter) -> Anatomy:
    visit = _Walk(selection)
    visit.path_of[id(model)] = prefix
    visit.descend(model, prefix)
    return visit.anatomy


def activation_of(module: Any) -> str | None:
    if isinstance(module, nn.ELU):
        return "elu" if module.alpha == 1 else None
    known = next((name for cls, name in _FUNCTIONS.items() if isinstance(module, cls)), None)
    if known is None and type(module).__module__ == "transformers.activations":
        return next(
            (name for name in ("gelu", "silu", "mish") if name in type(module).__name__.lower()), None
        )
    return known


def unit_axis(module: Any) -> int | None:
    """Where the module puts its units or channels; None if it keeps its input's layout."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torch.nn") and cls.__name__.startswith(_CHANNELS_FIRST):
            return 1
    return -1 if _internals.members(module)[0] and not isinstance(module, nn.PReLU) else None


class _Walk:
    def __init__(self, selection: PathFilter) -> None:
        self.anatomy = Anatomy()
        self.path_of: dict[int, str] = {}
        self._selection = selection
        self._taken: set[str] = set()

    def descend(self, module: Any, path: str) -> None:
        anatomy, admitted = self.anatomy, self._selection.admits(path)
        kind = getattr(module, "original_name", type(module).__name__)  # A scripted module has one.
        anatomy.nodes[path] = Node(path, type=kind, activation=activation_of(module))
        declared = len(anatomy.nodes)
        if admitted:
            anatomy.layers[path] = module
        parameters, buffers, children = _internals.members(module)
        for name, tensor in (parameters | buffers).items():
            if nn.parameter.is_lazy(tensor):
                anatomy.built = False
            elif (own := self._place(tensor, path, name, "weight")) is not None:
                if name in parameters:
                    anatomy.parameters[own] = tensor
                if self._selection.admits(own):
                    anatomy.weights[own] = tensor
                    anatomy.nodes[own] = _weight_node(own, tensor, is_buffer=name in buffers)
        for name, wrapped in children.items():
            child = _internals.uncompiled(wrapped)
            if (own := self._place(child, path, name, "layer")) is not None:
                self.descend(child, own)
        if not admitted and len(anatomy.nodes) == declared:
            del anatomy.nodes[path]

    def _place(self, thing: Any, parent: str, name: str, role: str) -> str | None:
        """The path of a module or tensor, or None if it already has one elsewhere."""
        path = paths.unique(paths.join(parent, name.strip("/") or role), self._taken)
        self._taken.add(limits.check_name(path, "The path"))
        first = self.path_of.setdefault(id(thing), path)
        if first == path:
            return path
        if first and self._selection.admits(path) and self._selection.admits(first):
            kind = type(thing).__name__ if role == "layer" else _dtype_name(thing)
            self.anatomy.nodes[path] = Node(path, role, kind, same_as=first)
        return None


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _weight_node(path: str, tensor: Any, *, is_buffer: bool) -> Node:
    variety = None
    if any(part.lower() in ("lora_a", "lora_b") for part in path.split("/")):
        variety = "lora"
    elif tensor.element_size() == 1 and tensor.dim() > 1 and _dtype_name(tensor) != "bool":
        variety = "quantized"
    elif is_buffer:
        variety = "state"
    shape = tuple(tensor.shape)
    return Node(
        path, "weight", _dtype_name(tensor), tensor.numel(), tensor.requires_grad, shape, variety=variety
    )

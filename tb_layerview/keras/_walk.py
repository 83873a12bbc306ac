"""Finds a Keras model's layers and weights, and gives each its path."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import keras

from tb_layerview._core import limits, paths
from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._core.paths import PathFilter
from tb_layerview._core.tree import Node
from tb_layerview.keras import _internals


@dataclass
class Anatomy:
    """What the filter admits, by path and in model order. A shared thing is under its first path."""

    nodes: list[Node] = field(default_factory=list)
    layers: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    path_of: dict[int, str] = field(default_factory=dict)
    """By `id`, for every layer and variable, admitted or not."""
    every_layer: dict[str, Any] = field(default_factory=dict)


def check_model(model: object) -> None:
    if isinstance(model, keras.layers.Layer):
        return
    if any(cls.__module__.startswith(("tf_keras", "tensorflow.python.keras")) for cls in type(model).__mro__):
        raise ArgumentTypeError(
            "This is a Keras 2 (tf_keras) model, and tb-layerview needs Keras 3. Build the model with "
            "`import keras`, and unset TF_USE_LEGACY_KERAS."
        )
    raise ArgumentTypeError(f"Expected a Keras 3 model or layer, not {type(model).__name__}.")


def walk(model: Any, prefix: str = "", selection: PathFilter | None = None) -> Anatomy:
    anatomy = Anatomy(path_of={id(model): prefix})
    if prefix:
        anatomy.nodes.append(_layer_node(model, prefix))
    _Walk(anatomy, selection or PathFilter()).descend(model, prefix, bool(model.trainable))
    return anatomy


def activation_of(layer: Any) -> str | None:
    """The function that the layer applies last, where that can be told."""
    if isinstance(layer, keras.layers.ReLU):
        return "leaky_relu" if layer.negative_slope else "relu6" if layer.max_value == 6 else "relu"
    if isinstance(layer, keras.layers.ELU):
        return "elu" if layer.alpha == 1 else None
    # In a composite layer, an attribute of that name is usually applied somewhere inside.
    if _internals.children(layer) and not is_recurrent(layer):
        return None
    name = getattr(getattr(layer, "activation", None), "__name__", None)
    return None if name in (None, "linear") else str(name).lower()


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, keras.layers.RNN)


def unit_axis(layer: Any, rank: int) -> int:
    """The axis of an output that holds the layer's units or channels."""
    layout = getattr(layer, "data_format", None)
    if layout is None and rank >= 4 and not isinstance(layer, keras.layers.Dense):
        layout = keras.config.image_data_format()
    return 1 if layout == "channels_first" else -1


class _Walk:
    def __init__(self, anatomy: Anatomy, selection: PathFilter) -> None:
        self._anatomy = anatomy
        self._selection = selection
        self._taken: set[str] = set()

    def descend(self, layer: Any, path: str, trainable: bool) -> None:
        anatomy = self._anatomy
        for variable in _internals.own_weights(layer):
            if (own := self._place(variable, path, "weight")) and self._selection.admits(own):
                anatomy.weights[own] = variable
                anatomy.nodes.append(_weight_node(layer, variable, own, trainable))
        for child in _internals.children(layer):
            if isinstance(child, keras.layers.InputLayer) or not (own := self._place(child, path, "layer")):
                continue
            anatomy.every_layer[own] = child
            position, admitted = len(anatomy.nodes), self._selection.admits(own)
            if admitted:
                anatomy.layers[own] = child
            self.descend(child, own, bool(child.trainable))
            if admitted or len(anatomy.nodes) > position:
                anatomy.nodes.insert(position, _layer_node(child, own))

    def _place(self, thing: Any, parent: str, role: str) -> str | None:
        """The path of a layer or weight, or None if it already has one elsewhere."""
        path = paths.unique(paths.join(parent, str(thing.name).strip("/") or role), self._taken)
        self._taken.add(limits.check_name(path, "The path"))
        first = self._anatomy.path_of.setdefault(id(thing), path)
        if first == path:
            return path
        if first and self._selection.admits(path) and self._selection.admits(first):
            kind = type(thing).__name__ if role == "layer" else str(thing.dtype)
            self._anatomy.nodes.append(Node(path, role, kind, same_as=first))
        return None


def _layer_node(layer: Any, path: str) -> Node:
    weights = layer.weights
    return Node(
        path,
        type=type(layer).__name__,
        params=sum(math.prod(weight.shape) for weight in weights),
        trainable=bool(layer.trainable and (not weights or any(weight.trainable for weight in weights))),
        shape=_internals.output_shape(layer),
        activation=activation_of(layer),
    )


def _weight_node(layer: Any, variable: Any, path: str, trainable: bool) -> Node:
    variety = None
    if variable.name.startswith("lora_"):
        variety = "lora"
    elif _internals.is_state(layer, variable):
        variety = "quantized" if getattr(layer, "quantization_mode", None) else "state"
    shape = tuple(int(n) for n in variable.shape)
    trainable = trainable and bool(variable.trainable)
    return Node(path, "weight", str(variable.dtype), math.prod(shape), trainable, shape, variety=variety)

"""Auxiliary outputs: the tensors that leave a tapped step beside its own outputs, and what each one is."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.observations import Loss
from tb_layerview._measuring import dispatch

M = TypeVar("M")


class BatchValue(NamedTuple):
    """A metric's result over this batch alone; `key` picks from a result that is a dict."""

    name: str
    metric: int
    key: str | None


class RunningOnly(NamedTuple):
    """A log value whose metric cannot be repeated on one batch."""

    name: str
    cause: str
    """If it raised."""


class MetricState(NamedTuple):
    metric: int
    position: int


class AddsUp(NamedTuple):
    metric: int


class HeldLoss(NamedTuple):
    """The loss and the size of its batch."""

    name: str


class LearningRate(NamedTuple):
    """Its fields are those of the engine's `Rate`."""

    optimizer: str = ""
    model: str | None = None


class Norms(NamedTuple):
    """Of these weights' gradients. With `skips`, the optimizer leaves out a step where one is not finite."""

    weights: tuple[str, ...]
    skips: bool
    whole: tuple[tuple[int, int], ...] = ()
    """The position and size of those that follow the others' norms with all their elements."""

    def read(self, vector: NDArray[Any]) -> NDArray[Any]:
        if not self.whole:
            return vector
        normed, places, starts = _layout(len(self.weights), self.whole)
        norms = np.empty(len(self.weights))
        norms[normed] = vector[: len(normed)]
        norms[places] = np.sqrt(np.add.reduceat(np.square(vector, dtype=np.float64), starts))
        return norms


@functools.lru_cache(maxsize=16)
def _layout(count: int, whole: tuple[tuple[int, int], ...]) -> tuple[NDArray[Any], ...]:
    places, sizes = np.array(whole).T
    normed = np.setdiff1d(np.arange(count), places)
    return normed, places, len(normed) + np.cumsum(sizes) - sizes


class Flags(NamedTuple):
    """The engine's `FiniteFlags`."""

    layers: tuple[str, ...]


class Gradient(NamedTuple):
    """Of a sparse gradient, only the rows that it has."""

    path: str


class Activation(NamedTuple):
    path: str
    call: int
    output: int
    name: str
    is_mask: bool


class Called(NamedTuple):
    """An activation function that the model calls on a layer's output. Its tensor means nothing."""

    path: str
    function: str


class Received(NamedTuple):
    """What a first layer with weights was given."""

    path: str


class Predicted(NamedTuple):
    """What the step's loss with this number was given. The shapes in `loss` are still open."""

    number: int
    loss: Loss


class Expected(NamedTuple):
    """The targets of the step's loss with this number."""

    number: int


class Logged(NamedTuple):
    """From `log_scalars` or `log_tensors` in the step. Without a name, the entry's step."""

    entry: int
    kind: str
    split: str | None
    name: str | None


class Unreachable(NamedTuple):
    """Something that ran inside control flow."""

    kind: str
    path: str | None


_SMALL = (BatchValue, MetricState, AddsUp, HeldLoss, LearningRate, Norms, Flags)


class Legend:
    """Compiled functions return only tensors under plain keys; this remembers the keys' meanings."""

    def __init__(self) -> None:
        self._keys: dict[tuple[type, Any], str] = {}
        self._meanings: dict[str, Any] = {}

    def keyed(self, aux: list[tuple[Any, Any]]) -> dict[str, Any]:
        keyed = {}
        for meaning, tensor in aux:
            identity = (type(meaning), meaning)
            if identity not in self._keys:
                self._keys[identity] = f"{len(self._keys):07d}"
                self._meanings[self._keys[identity]] = meaning
            keyed[self._keys[identity]] = tensor
        return keyed

    def explained(self, keyed: Mapping[str, Any]) -> AuxOutputs:
        return AuxOutputs([(self._meanings[key], tensor) for key, tensor in keyed.items()])


class AuxOutputs:
    def __init__(self, entries: list[tuple[Any, Any]]) -> None:
        self._by_type: dict[type, list[tuple[Any, Any]]] = {}
        for entry in entries:
            self._by_type.setdefault(type(entry[0]), []).append(entry)

    def fetch(self) -> None:
        """Waits for the step, and brings what is read on every step to the host together."""
        lists = [self._by_type[meaning] for meaning in _SMALL if meaning in self._by_type]
        arrays = iter(dispatch.fetch([tensor for entries in lists for _, tensor in entries]))
        for entries in lists:
            entries[:] = [(meaning, next(arrays)) for meaning, _ in entries]

    def of_every_step(self) -> AuxOutputs:
        """Without what only a snapshot reads."""
        return AuxOutputs([entry for meaning in (*_SMALL, RunningOnly, Logged) for entry in self.of(meaning)])

    def of(self, meaning: type[M]) -> Iterator[tuple[M, Any]]:
        return iter(self._by_type.get(meaning, ()))

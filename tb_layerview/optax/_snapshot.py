"""What a snapshot takes of an update: a summary of each large tensor, and the small ones as they are."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core.kinds import GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._measuring import jax_reduction
from tb_layerview._measuring.jax_reduction import Item
from tb_layerview.optax._layout import Layout

BEFORE = "before"
"""A part beside the kinds: the weights as the update found them."""

Parts = dict[str, dict[str, Any]]
"""Tensors, or what stands for them, by part and by the pytree's own paths."""


class Tensors(NamedTuple):
    """By the pytree's own paths."""

    weights: dict[str, Any]
    """Before the update."""
    gradients: dict[str, Any]
    updates: dict[str, Any]


class Snapshot:
    def __init__(self, layout: Layout, kinds: Collection[str], tensors: Tensors) -> None:
        # What is not recorded need not be kept. One update shows whether the step was left out.
        moved = layout.trained if WEIGHTS in kinds or UPDATES in kinds else layout.smallest
        self._forms, self._kinds = layout.forms, kinds
        self.tensors = Tensors(
            tensors.weights, _among(tensors.gradients, layout.trained), _among(tensors.updates, moved)
        )

    def gradients(self) -> list[tuple[str, Item]]:
        """Those that stay on their devices."""
        return self._items(GRADIENTS, self.tensors.gradients)

    def results(self) -> list[tuple[str, Item]]:
        """The same of the other parts. The one that is seldom wanted is last."""
        weights, _, updates = self.tensors
        after = self._items(WEIGHTS, weights) if WEIGHTS in self._kinds else []
        return [*self._items(UPDATES, updates), *after, *self._items(BEFORE, weights)]

    def whole(self) -> Tensors:
        """The others, for `parts_of`."""
        forms = self._forms
        small = ({p: x for p, x in own.items() if not forms[p].stays} for own in self.tensors)
        return Tensors(*({p: jax_reduction.whole(x, forms[p]) for p, x in own.items()} for own in small))

    @staticmethod
    def parts_of(whole: Tensors) -> Parts:
        """On the host. The updates are the optimizer's, as the engine takes the weights' change itself."""
        weights, gradients, updates = whole
        after = {path: _made(WEIGHTS, whole, path) for path in weights}
        return {GRADIENTS: gradients, UPDATES: updates, WEIGHTS: after, BEFORE: weights}

    def _items(self, part: str, paths: Collection[str]) -> list[tuple[str, Item]]:
        make = functools.partial(_made, part, self.tensors)
        staying = (path for path in paths if self._forms[path].stays)
        return [(part, Item(path, self._forms[path], functools.partial(make, path))) for path in staying]


def _among(tensors: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    return {path: tensors[path] for path in paths if path in tensors}


def _made(part: str, tensors: Tensors, path: str) -> Any:
    """In NumPy or JAX. An update is what the weight really changes by, once that is rounded."""
    weight, gradient, update = (own.get(path) for own in tensors)
    if part == GRADIENTS:
        return gradient
    if weight is None:
        return update
    if part == BEFORE or update is None:
        return weight
    after = (weight + update).astype(weight.dtype)
    wide = weight.dtype if weight.dtype.itemsize >= 4 else np.float32
    return after if part == WEIGHTS else after.astype(wide) - weight.astype(wide)

"""The outputs of a model's layers in one snapshot, pooled over their calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tb_layerview._core import paths
from tb_layerview._measuring import pooling
from tb_layerview._measuring.dispatch import as_real
from tb_layerview._training.model_tree import ModelTree


class Activations:
    def __init__(self, tree: ModelTree) -> None:
        self.calls: dict[str, list[pooling.Call]] = defaultdict(list)
        self.shapes: dict[str, tuple[int | None, ...]] = {}
        """Without the size of the batch."""
        self._tree = tree
        self._axis = -1

    def add(self, layer: str, position: int, output: Any, mask: Any = None, *, stable: bool = False) -> None:
        """A layer's first output is under its path, and the others below it.

        A `stable` output stays as it is until the snapshot is recorded.
        """
        tree = self._tree
        if layer not in tree.layers or (not layer and len(tree.all_layers) > 1):
            return
        shape = tuple(map(int, output.shape))
        self._axis = tree.framework.unit_axis(tree.layers[layer], len(shape)) or self._axis
        path = paths.join(layer, f"output_{position}") if position else layer or "output"
        function = None if position else tree.nodes[layer].activation
        call = pooling.measure(as_real(output), function, self._axis, mask, stable=stable)
        pooling.append(self.calls[path], call)
        self.shapes[path] = (None, *shape[1:])[: len(shape)]

    def extend(self, others: Iterable[Activations]) -> None:
        for other in others:
            self.shapes.update(other.shapes)
            for path, calls in other.calls.items():
                self.calls[path] += calls

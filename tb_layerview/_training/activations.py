"""The outputs of a model's layers in one snapshot, pooled over their calls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tb_layerview._core import paths, scalar_roles
from tb_layerview._measuring import pooling
from tb_layerview._measuring.dispatch import as_real
from tb_layerview._training.model_tree import ModelTree


@dataclass
class Output:
    name: str
    shape: tuple[int | None, ...]
    """Without the size of the batch."""
    calls: list[pooling.Call] = field(default_factory=list)


class Activations:
    def __init__(self, tree: ModelTree) -> None:
        self.outputs: dict[tuple[str, int], Output] = {}
        """By layer, and position among all that it returns."""
        self._tree = tree
        self._axis = -1

    def add(
        self,
        layer: str,
        position: int,
        output: Any,
        mask: Any = None,
        name: str = "",
        *,
        stable: bool = False,
    ) -> None:
        """A loss is passed over. A `stable` output stays as it is until the snapshot is recorded."""
        tree, shape = self._tree, tuple(map(int, output.shape))
        if layer not in tree.layers or (not layer and len(tree.all_layers) > 1):
            return
        if not shape or scalar_roles.from_name(name).role == scalar_roles.LOSS:
            return
        self._axis = tree.framework.unit_axis(tree.layers[layer], len(shape)) or self._axis
        function = None if position else tree.nodes[layer].activation
        call = pooling.measure(as_real(output), function, self._axis, mask, stable=stable)
        own = self.outputs.setdefault((layer, position), Output(name.replace("/", "_"), (None, *shape[1:])))
        pooling.append(own.calls, call)

    def extend(self, others: Iterable[Activations]) -> None:
        for other in others:
            for key, output in other.outputs.items():
                self.outputs.setdefault(key, Output(output.name, output.shape)).calls += output.calls

    def by_path(self) -> tuple[dict[str, Output], dict[str, str]]:
        """A layer's first output is under its path, and the others below it. Also the other names of each."""
        firsts = dict(sorted(self.outputs, reverse=True))
        found: dict[str, Output] = {}
        aliases: dict[str, str] = {}
        for (layer, position), output in self.outputs.items():
            names = [paths.join(layer, output.name)] if output.name else []
            names = [name for name in names if name not in self._tree.nodes and name not in found]
            names += [paths.join(layer, f"output_{position}")] if position else []
            path = (layer or "output") if position == firsts[layer] else names[0]
            found[path] = output
            aliases.update((name, path) for name in names if name != path)
        return found, aliases

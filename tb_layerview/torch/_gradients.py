"""The gradients of the weights that an optimizer holds, and their norms before and after clipping."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._measuring import merging
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_report import GradientNorms
from tb_layerview.torch import _norms, _sharding


class Gradients:
    def __init__(
        self, optimizer: Any, workers: merging.Workers | None, fetch: Callable[[Any], NDArray[Any]]
    ) -> None:
        self._optimizer, self._workers, self._fetch = optimizer, workers, fetch
        self._trained: dict[str, Any] = {}
        self._source: tuple[ModelTree, list[int]] | None = None
        self._unclipped: tuple[tuple[str, ...], Any] | None = None
        self._clipped: set[str] = set()

    def trained(self, tree: ModelTree) -> dict[str, Any]:
        """The weights that the optimizer holds, whether the filter admits them or not."""
        groups = self._optimizer.param_groups
        sizes = [len(group["params"]) for group in groups]
        if self._source is None or self._source[0] is not tree or self._source[1] != sizes:
            held = {id(parameter) for group in groups for parameter in group["params"]}
            self._trained = {path: weight for path, weight in tree.all_weights.items() if id(weight) in held}
            self._source = tree, sizes
        return self._trained

    def present(self, tree: ModelTree) -> dict[str, Any]:
        return {path: g for path, weight in self.trained(tree).items() if (g := weight.grad) is not None}

    def before_clipping(self, tree: ModelTree, clipped: list[Any]) -> None:
        """A loop may clip part by part, or again after each batch that it accumulates."""
        gradients, ids = self.present(tree), set(map(id, clipped))
        ours = {path for path, gradient in gradients.items() if id(gradient) in ids}
        if ours and (self._unclipped is None or ours & self._clipped):
            self._unclipped, self._clipped = (tuple(gradients), _norms.norms(self._own(gradients))), set()
        self._clipped |= ours

    def norms(
        self, gradients: Mapping[str, Any], scale: float
    ) -> tuple[GradientNorms | None, GradientNorms | None]:
        """As they are, and before clipping. Of sharded gradients only the first worker learns them."""
        unclipped, self._unclipped = self._unclipped, None
        if not gradients:
            return None, None
        own = self._own(gradients)
        vector = _norms.norms(own)
        values = _norms.on_host(torch.cat([vector, unclipped[1]]) if unclipped else vector, own, self._fetch)
        if self._workers and _sharding.any_sharded(gradients):
            if (merged := merging.norms(self._workers, values.tolist())) is None:
                return None, None
            values = np.array(merged)
        now, before = np.split(values / scale, [len(own)])
        return (
            GradientNorms.of_weights(tuple(gradients), now),
            GradientNorms.of_weights(unclipped[0], before) if unclipped else None,
        )

    def _own(self, gradients: Mapping[str, Any]) -> list[Any]:
        if not _sharding.any_sharded(gradients):
            return list(gradients.values())
        first = self._workers is None or self._workers.rank == 0
        return [_sharding.counted_here(gradient, first=first) for gradient in gradients.values()]

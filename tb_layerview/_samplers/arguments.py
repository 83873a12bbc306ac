"""Checks the arrays that users pass as draws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.draws import DrawKey
from tb_layerview._core.errors import ArgumentError, ArgumentTypeError
from tb_layerview._measuring import trees
from tb_layerview._measuring.dispatch import adapter_of

Block = dict[DrawKey, NDArray[Any]]
"""Arrays [chain, draw, ...] that agree in their first two axes."""


def check_block(draws: object, stats: object) -> Block:
    block: Block = {}
    for is_stat, tree in enumerate((draws, stats)):
        if tree is not None and not isinstance(tree, Mapping) and not hasattr(tree, "_fields"):
            example = "stats={'diverging': flags}" if is_stat else "{'mu': draws}"
            raise ArgumentTypeError(
                f"Draws need names: pass a mapping such as {example}, not {type(tree).__name__}."
            )
        for name, value in trees.flatten(tree).items():
            block[DrawKey(name, bool(is_stat))] = _check_array(name, value, bool(is_stat))
    if len({array.shape[:2] for array in block.values()}) > 1:
        shapes = ", ".join(f"{key.name!r} has {array.shape}" for key, array in block.items())
        raise ArgumentError(f"All arrays of one call must agree in [chain, draw], but {shapes}.")
    return block


def _check_array(name: str, value: Any, is_stat: bool) -> NDArray[Any]:
    adapter = adapter_of(value)
    if adapter.is_traced(value):
        raise ArgumentTypeError(
            f"{name!r} is being traced and has no value yet. Call log_draws outside compiled code."
        )
    array = adapter.to_numpy(value)
    if array.ndim < 2 or (is_stat and array.ndim > 2) or not len(array):
        layout = "[chain, draw]" if is_stat else "[chain, draw, ...]"
        raise ArgumentTypeError(
            f"{name!r} has shape {array.shape}; it must be {layout}. For a single chain, pass values[None]."
        )
    return array


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """As bool, int64, float32 or float64."""
    if array.dtype in (np.float32, np.float64, np.int64, np.bool_):
        return array
    if array.dtype.kind in "iu" and array.itemsize < 8:
        return array.astype(np.int64)
    return array.astype(np.float32 if array.itemsize < 4 else np.float64)

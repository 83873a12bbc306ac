"""Which units of a layer sit in the flat part of its activation function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._arrays.dispatch import adapter_of

SATURATED_SHARE = 0.95
"""A unit is saturated if this share of its outputs is; it is dead only if all of them are."""

_INF = math.inf
_NEAR_ZERO = (-1e-3, 1e-3)
# The outputs, between two bounds, at which the function is off.
_DEAD = {
    "relu": (-_INF, 0.0),
    "relu6": (-_INF, 0.0),
    **dict.fromkeys(("gelu", "silu", "swish", "mish", "softplus", "hard_silu", "hard_swish"), _NEAR_ZERO),
}
# The outputs, beyond two bounds, at which the function is flat.
_SATURATED = {
    "sigmoid": (0.01, 0.99),
    "hard_sigmoid": (0.0, 1.0),
    "tanh": (-0.98, 0.98),
    "hard_tanh": (-1.0, 1.0),
    "softsign": (-0.9, 0.9),
    "relu6": (-_INF, 6.0),
    "elu": (-0.99, _INF),
    "selu": (-1.74, _INF),
}


class Units(NamedTuple):
    """NaN where the function cannot die, or cannot saturate."""

    units: float = math.nan
    dead: float = math.nan
    saturated: float = math.nan


def judge(outputs: Sequence[Any], function: str | None, axis: int = -1) -> Units:
    """`outputs` are a layer's calls in one batch; its units or channels lie along `axis`."""
    off, flat = _DEAD.get(function or ""), _SATURATED.get(function or "")
    tensors = [adapter_of(output).native(output) for output in outputs] if off or flat else []
    tensors = [x for x in tensors if len(x.shape) >= 2 and math.prod(x.shape)]
    if len({x.shape[axis] for x in tensors}) > 1:
        # One activation module serves layers of several widths, so each call has its own units.
        return Units(*np.sum([judge([x], function, axis) for x in tensors], axis=0).tolist())
    if not tensors:
        return Units()
    units = int(tensors[0].shape[axis])
    dead, saturated, seen = np.zeros(units, np.int64), np.zeros(units, np.int64), 0
    for x in tensors:
        others = tuple(i for i in range(len(x.shape)) if i != axis % len(x.shape))
        seen += math.prod(x.shape) // units
        if off:
            dead += adapter_of(x).count_true((x >= off[0]) & (x <= off[1]), others)
        if flat:
            saturated += adapter_of(x).count_true((x <= flat[0]) | (x >= flat[1]), others)
    return Units(
        units,
        int(np.sum(dead == seen)) if off else math.nan,
        int(np.sum(saturated >= SATURATED_SHARE * seen)) if flat else math.nan,
    )

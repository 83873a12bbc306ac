"""Which units of a layer sit in the flat part of its activation function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._measuring.dispatch import adapter_of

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


class Counts(NamedTuple):
    """For each unit, how many of its `seen` outputs were off or flat; None where it cannot be."""

    units: int
    seen: int
    off: NDArray[np.int64] | None
    flat: NDArray[np.int64] | None


def judge(outputs: Sequence[Any], function: str | None, axis: int = -1) -> Units:
    """`outputs` are a layer's calls in one batch; its units or channels lie along `axis`."""
    return verdict([counts for output in outputs if (counts := count(output, function, axis))])


def count(output: Any, function: str | None, axis: int) -> Counts | None:
    off, flat = _DEAD.get(function or ""), _SATURATED.get(function or "")
    if not off and not flat:
        return None
    x = adapter_of(output).native(output)
    if len(x.shape) < 2 or not math.prod(x.shape):
        return None
    adapter, units = adapter_of(x), int(x.shape[axis])
    others = tuple(i for i in range(len(x.shape)) if i != axis % len(x.shape))
    return Counts(
        units,
        math.prod(x.shape) // units,
        adapter.count_true(_between(x, *off), others) if off else None,
        adapter.count_true((x <= flat[0]) | (x >= flat[1]), others) if flat else None,
    )


def _between(x: Any, low: float, high: float) -> Any:
    return x <= high if low == -_INF else (x >= low) & (x <= high)


def verdict(calls: Sequence[Counts]) -> Units:
    if len({call.units for call in calls}) > 1:
        # One activation module serves layers of several widths, so each call has its own units.
        return Units(*np.sum([verdict([call]) for call in calls], axis=0).tolist())
    if not calls:
        return Units()
    seen = sum(call.seen for call in calls)
    off = [call.off for call in calls if call.off is not None]
    flat = [call.flat for call in calls if call.flat is not None]
    return Units(
        calls[0].units,
        int(np.sum(np.sum(off, axis=0) == seen)) if off else math.nan,
        int(np.sum(np.sum(flat, axis=0) >= SATURATED_SHARE * seen)) if flat else math.nan,
    )

"""Norms inside a compiled step, where nothing can be done again if a square overflows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

SHRINK = 2.0**-80
"""Times this, no sum of squares of finite float32 values overflows."""
_HUGE = 1e10


def norms(ops: Any, tensors: Sequence[Any]) -> Any:
    """The vector of the L2 norms of float32 tensors. `ops` has NumPy's functions for them."""
    # Without the `where`, XLA would square first and then shrink.
    small = [ops.where(ops.abs(x) > _HUGE, x * SHRINK, 0.0) for x in tensors]
    plain, shrunk = (ops.sqrt(ops.stack([ops.sum(ops.square(x)) for x in each])) for each in (tensors, small))
    return ops.where(ops.isinf(plain), shrunk / SHRINK, plain)

"""Norms inside a compiled step, where nothing can be done again if a square overflows or underflows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_SHRINK, _GROW = 2.0**-64, 2.0**47
"""For elements above 2 and for the rest. The square of any float32 from 1e-33 up then counts."""


def norms(ops: Any, tensors: Sequence[Any]) -> Any:
    """The vector of the L2 norms of float32 tensors. `ops` has NumPy's functions for them."""
    # The `where` also keeps XLA from squaring first and then scaling.
    shrunk = [ops.where(ops.abs(x) > 2, x * _SHRINK, 0.0) for x in tensors]
    grown = [ops.where(ops.abs(x) > 2, 0.0, x * _GROW) for x in tensors]
    large, small = (ops.sqrt(ops.stack([ops.sum(ops.square(x)) for x in each])) for each in (shrunk, grown))
    large, small = large / _SHRINK, small / _GROW
    return ops.where(large == 0, small, large * ops.sqrt(1 + ops.square(small / large)))

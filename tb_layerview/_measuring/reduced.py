"""A tensor that stayed on its devices. What a compiled function made of it stands in its place."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._measuring.adapter import Adapter
from tb_layerview._measuring.summaries import Summary


@dataclass(frozen=True, eq=False)
class Reduced:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    summary: Summary
    drift_sample: NDArray[np.float64] | None
    lattice: NDArray[Any]
    """Evenly spaced elements, on the tensor's own axes."""
    checksum: Hashable


class ReducedAdapter(Adapter):
    def is_real(self, value: Any) -> bool:
        return True

    def to_numpy(self, value: Any) -> NDArray[Any]:
        raise ValueError("only a summary of so large a tensor leaves a compiled function")

    def checksums(self, values: Sequence[Any]) -> list[Hashable]:
        return [value.checksum for value in values]

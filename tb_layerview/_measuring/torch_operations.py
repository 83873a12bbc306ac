"""PyTorch's operators for measuring on a device. None has a size of output that depends on the values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64}
_LANES = 256
"""Counters for each bin, so that neighbouring threads of a GPU do not queue for one."""


@dataclass(frozen=True)
class TorchOperations:
    device: Any
    xp = torch
    compiles = False

    def run(self, function: Callable[[Any, Any, Any], Any], static: Hashable, arrays: Any) -> Any:
        # Autocast refuses to join 16-bit floats of the other type than its own.
        if self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type):
            with torch.autocast(self.device.type, enabled=False):
                return function(self, static, arrays)
        return function(self, static, arrays)

    def after(self, arrays: Any, earlier: Any) -> Any:
        return arrays

    def working_dtype(self, values: Any) -> np.dtype[Any] | None:
        if values.element_size() <= 2 or values.dtype == torch.float32:
            return np.dtype(np.float32)
        return None if self.device.type == "mps" else np.dtype(np.float64)

    def put(self, values: Any) -> Any:
        tensor = values.detach() if torch.is_tensor(values) else torch.from_numpy(np.array(values))
        if tensor.is_cpu and self.device.type == "cuda":
            # From pageable memory, the copy would wait for all that the device has to do.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def constant(self, make: Callable[..., NDArray[Any]], *arguments: Hashable) -> Any:
        # Another stream could read it before it has arrived.
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        return _constant(self, stream, make, arguments)

    def copy(self, values: Any) -> Any:
        return values.clone(memory_format=torch.contiguous_format)

    def to_numpy(self, values: Any) -> NDArray[Any]:
        array: NDArray[Any] = values.numpy(force=True)
        return array

    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return values.to(_DTYPES[dtype])

    def min(self, values: Any) -> Any:
        return values.amin(-1, keepdim=True)

    def max(self, values: Any) -> Any:
        return values.amax(-1, keepdim=True)

    def sum(self, values: Any) -> Any:
        return values.sum(-1, keepdim=True)

    def sort(self, values: Any) -> Any:
        return values.sort().values

    def integers(self, values: Any) -> Any:
        return values.long()

    def count(self, flags: Any, axes: Sequence[int] = (-1,)) -> Any:
        return flags.sum(tuple(axes), keepdim=True)

    def take(self, values: Any, positions: Any) -> Any:
        return values.index_select(-1, positions)

    def take_each(self, values: Any, positions: Any) -> Any:
        return values.gather(-1, positions)

    def search(self, ordered: Any, edges: Any) -> Any:
        return torch.searchsorted(ordered, edges)

    def count_below(self, values: Any, edges: Any) -> Any:
        # `histc` raises under deterministic algorithms, and `bincount` waits.
        bins = torch.searchsorted(edges, values.contiguous(), right=True)
        rows, size = bins.shape
        counts = bins.new_zeros((rows, edges.shape[1] + 1, _LANES), dtype=torch.int32)
        one, even = counts.new_ones(()), size - size % _LANES
        for part in (bins[:, :even].reshape(rows, even // _LANES, _LANES), bins[:, None, even:]):
            if part.numel():
                counts = counts.scatter_add(1, part, one.expand(part.shape))
        return counts.sum(-1).cumsum(-1)[:, :-1]


@functools.lru_cache(maxsize=64)
def _constant(
    operations: TorchOperations, stream: Any, make: Callable[..., NDArray[Any]], arguments: tuple[Any, ...]
) -> Any:
    return operations.put(make(*arguments))

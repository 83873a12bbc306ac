"""PyTorch tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._core import tally
from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._core.grid import Grid
from tb_layerview._core.pieces import Piece, Zeros
from tb_layerview._measuring import device
from tb_layerview._measuring.adapter import Adapter, Held, OnDevice, checksum
from tb_layerview._measuring.kernel import host_piece

_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64}
_NORMED = (torch.float16, torch.bfloat16, torch.float32)
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class TorchAdapter(Adapter):
    def owns(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def is_real(self, value: Any) -> bool:
        return not value.is_complex() and not value.is_meta

    def parts(self, value: Any) -> Any:
        return torch.view_as_real(value.detach().resolve_conj())

    def is_spread(self, value: Any) -> bool:
        return _is_distributed(value) and not all(each.is_replicate() for each in value.placements)

    def is_captured(self, value: Any) -> bool:
        return bool(value.is_cuda) and is_capturing()

    def to_numpy(self, value: Any) -> NDArray[Any]:
        if self.is_spread(value):
            raise ArgumentTypeError("A sharded DTensor has no value on one worker; pass its full_tensor().")
        tensor = _plain(value)
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        array: NDArray[Any] = (tensor.float() if _unknown_to_numpy(tensor) else tensor).numpy(force=True)
        return array

    def hold(self, value: Any) -> Held:
        if self.on_host(value) or self.is_spread(value):
            return self.to_numpy(value).copy()
        return OnDevice(_plain(value).clone())

    def fetch(self, values: Sequence[Any]) -> list[NDArray[Any]]:
        if all(map(self.on_host, values)):
            return super().fetch(values)
        alike: dict[tuple[Any, bool], list[int]] = {}
        for i, value in enumerate(values):
            # Floats widen to a common type without loss; integers would not.
            alike.setdefault((value.device, value.is_floating_point()), []).append(i)
        found = {}
        for members in alike.values():
            flat = self.to_numpy(torch.cat([values[i].reshape(-1) for i in members]))
            parts = np.split(flat, np.cumsum([values[i].numel() for i in members])[:-1])
            found.update({i: part.reshape(values[i].shape) for i, part in zip(members, parts, strict=True)})
        return [found[i] for i in range(len(values))]

    def checksums(self, values: Sequence[Any]) -> list[Hashable]:
        tensors = [_plain(value) for value in values]
        tensors = [x if x.layout == torch.strided else x.to_sparse_coo().coalesce().values() for x in tensors]
        found: list[Hashable] = [
            checksum(x.reshape(-1).view(torch.uint8).numpy()) if self.on_host(x) else x._version
            for x in tensors
        ]
        # A change through `.data` leaves the version as it is.
        floats = [i for i, x in enumerate(tensors) if not self.on_host(x) and x.dtype in _NORMED]
        norms = torch._foreach_norm([tensors[i] for i in floats], 2, dtype=torch.float32) if floats else []
        for i, norm in zip(floats, self.fetch(norms), strict=True):
            found[i] = found[i], norm.tobytes()
        return found

    def on_host(self, value: Any) -> bool:
        return bool(value.is_cpu)

    def pieces(self, value: Any) -> list[Piece]:
        tensor = own_share(value) if self.is_spread(value) else _plain(value)
        if tensor.layout != torch.strided:
            stored = tensor.to_sparse_coo().coalesce().values()
            return [*self.pieces(stored), Zeros(tensor.numel() - stored.numel())]
        size = tensor.numel()
        if size <= device.SMALL or (self.on_host(tensor) and not _unknown_to_numpy(tensor)):
            return [host_piece(self.to_numpy(tensor))]
        if self.on_host(tensor) and tensor.dtype == torch.bfloat16:
            return [host_piece(tensor.resolve_neg().view(torch.int16).numpy(), bfloat16_bits=True)]
        narrow = tensor.element_size() <= 2 or tensor.dtype == torch.float32 or tensor.is_mps
        dtype = np.dtype(np.float32 if narrow else np.float64)
        if self.on_host(tensor):
            return [_NarrowFloats(tensor.reshape(-1))]
        return [device.DevicePiece(tensor.reshape(-1), size, dtype, _Operations())]

    def native(self, value: Any) -> Any:
        return _plain(value)

    def count_true(self, flags: Any, axes: tuple[int, ...]) -> NDArray[np.int64]:
        return np.asarray(self.to_numpy(flags.sum(axes) if axes else flags), np.int64)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which any read of a tensor would break."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def own_share(value: Any) -> Any:
    """This worker's shard of a DTensor; empty if it is a copy of an earlier worker's."""
    place = value.device_mesh.get_coordinate()
    first = place and not any(
        i for i, each in zip(place, value.placements, strict=True) if each.is_replicate()
    )
    return _plain(value) if first else _plain(value).new_empty(0)


def _is_distributed(value: Any) -> bool:
    return type(value) is not torch.Tensor and hasattr(value, "placements")


def _plain(value: Any) -> Any:
    tensor = value.detach()
    if _is_distributed(tensor):
        if any(each.is_partial() for each in tensor.placements):
            raise ArgumentTypeError("This DTensor awaits a reduction, so no worker has its values.")
        tensor = tensor.to_local()
    return tensor.dequantize() if tensor.is_quantized else tensor


def _unknown_to_numpy(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS)


class _NarrowFloats:
    """float8 in host memory, widened a stretch at a time."""

    def __init__(self, flat: Any) -> None:
        self._flat = flat
        self.size: int = flat.numel()

    def take(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return _Operations().take(self._flat, positions)

    def tally(self, grid: Grid) -> tally.Tally:
        return tally.merge(
            [host_piece(p.float().numpy()).tally(grid) for p in self._flat.split(device.CHUNK)]
        )


class _Operations:
    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return values.to(_DTYPES[dtype])

    def where(self, condition: Any, values: Any, otherwise: float) -> Any:
        return torch.where(condition, values, otherwise)

    def sort(self, values: Any) -> Any:
        return values.sort().values

    def sum(self, values: Any) -> float:
        return float(values.sum())

    def rank(self, ordered: Any, edges: NDArray[Any]) -> NDArray[np.int64]:
        ranks = torch.searchsorted(ordered, torch.as_tensor(edges, device=ordered.device))
        return np.asarray(ranks.cpu(), np.int64)

    def take(self, values: Any, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(values[torch.as_tensor(positions, device=values.device)].cpu().double())


ADAPTER = TorchAdapter()

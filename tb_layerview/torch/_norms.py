"""The norm of each gradient on every step: one fused call on a device, and one vector to read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._measuring.torch_adapter import ADAPTER
from tb_layerview.torch import _internals

_SMALL = 2**17
_STRETCH = 2**20
_TINY = 1e-15


def norms(gradients: Sequence[Any]) -> Any:
    """A vector, left on the first gradient's device. On a CPU no norm overflows."""
    tensors = [_plain(gradient) for gradient in gradients]
    alike: dict[tuple[Any, Any], list[int]] = defaultdict(list)
    for i, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(i)
    found, home = list(tensors), tensors[0].device
    for (device, dtype), members in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        parts = [_condensed(tensors[i], wide) if device.type == "cpu" else tensors[i] for i in members]
        # A lazy device may lack the fused operator, and would run its graph to compute that on the host.
        own = [_spelled_out(x.to(wide)) for x in parts] if is_lazy(device) else _internals.norms(parts, wide)
        for i, norm in zip(members, own, strict=True):
            found[i] = norm if device == home else norm.to(home)
    vector = torch.stack(found)
    return torch.from_numpy(on_host(vector, gradients)) if vector.is_cpu else vector


def is_lazy(device: Any) -> bool:
    """Whether it runs a step's graph when the loop marks its end, and once more for any read before that."""
    return device.type in ("lazy", "xla")


def on_host(
    vector: Any, gradients: Sequence[Any], fetch: Callable[[Any], NDArray[Any]] = ADAPTER.to_numpy
) -> NDArray[np.float64]:
    """`vector` starts with the norms of `gradients`, whose squares may have left the range of their type."""
    found = fetch(vector).astype(np.float64)
    own = found[: len(gradients)]
    # On a device a plain zero is taken as it is, since a second look at an idle layer would cost every step.
    tiny = (own < _TINY) & ((own > 0) | vector.is_cpu)
    for i in np.flatnonzero(np.isinf(own) | tiny).tolist():
        tensor = _plain(gradients[i])
        top = float(tensor.abs().max()) if tensor.numel() else 0.0
        found[i] = top * float((tensor.double() / top).norm()) if 0 < top < math.inf else top
    return found


def finite_flag(tensor: Any) -> Any:
    """One number, as `FiniteFlags` has them. A sum will not always do, as it overflows."""
    tensor = tensor.detach()
    if tensor.is_cpu and math.isfinite(total := tensor.sum()):
        return total
    low, high = torch.aminmax(tensor)
    return low.clamp(max=0) + high.clamp(min=0)


def has_flag(tensor: Any) -> bool:
    floats = tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return floats and plain and tensor.numel() > 0


def _condensed(tensor: Any, dtype: Any) -> Any:
    """A tensor of the same norm. On a CPU, `dot` is twice as fast, and in stretches it is more exact."""
    if tensor.numel() <= _SMALL:
        return tensor
    parts = (part.to(dtype) for part in tensor.reshape(-1).split(_STRETCH))
    return torch.stack([part.dot(part) for part in parts]).sqrt()


def _spelled_out(tensor: Any) -> Any:
    return (tensor * tensor).sum().sqrt()


def _plain(gradient: Any) -> Any:
    if gradient.layout != torch.strided:
        gradient = gradient.to_sparse_coo().coalesce().values()
    if gradient.requires_grad:
        gradient = gradient.detach()
    return ADAPTER.parts(gradient) if gradient.is_complex() else gradient

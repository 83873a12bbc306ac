"""Models that are wrapped, replicated or sharded over workers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from tb_layerview._measuring.torch_adapter import ADAPTER, own_share
from tb_layerview.torch import _internals

FLATTENED = "FullyShardedDataParallel flattens the parameters. Shard the model with fully_shard instead."


def unwrap(model: Any) -> tuple[Any, tuple[str, ...]]:
    """The user's own module, so that paths are as in one process, and the names that wrappers add."""
    fabrics = (sys.modules.get(f"{name}.wrappers") for name in ("lightning.fabric", "lightning_fabric"))
    wrappers = (
        torch.nn.parallel.DistributedDataParallel,
        torch.nn.DataParallel,
        *(module._FabricModule for module in fabrics if module),
    )
    model, names = _internals.uncompiled(model), ["_orig_mod"]
    while isinstance(model, wrappers):
        model, names = _internals.uncompiled(model.module), [*names, "module", "_forward_module"]
    return model, tuple(names)


def reduces_in_backward(model: Any) -> bool:
    """Whether the workers' gradients are combined by the time that a backward pass ends."""
    replicated = (isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in model.modules())
    return any(replicated) or gathers_weights(model)


def is_flattened(model: Any) -> bool:
    return _contains(model, "FullyShardedDataParallel")


def gathers_weights(model: Any) -> bool:
    """Whether calling the model begins with a wait for the other workers."""
    weights = dict(model.named_parameters())
    return any_sharded(weights) or is_flattened(model) or _contains(model, "FSDPModule")


def any_sharded(tensors: Mapping[str, Any]) -> bool:
    return any(type(x) is not torch.Tensor and hasattr(x, "placements") for x in tensors.values())


def counted_here(gradient: Any, *, first: bool) -> Any:
    """This worker's part of a gradient. One that all workers have is the `first` one's."""
    spread = ADAPTER.is_spread(gradient)
    share = own_share(gradient) if spread else ADAPTER.native(gradient)
    return share if share.numel() and (first or spread) else share.new_zeros(1)


def _contains(model: Any, name: str) -> bool:
    cls = getattr(sys.modules.get("torch.distributed.fsdp"), name, ())
    return any(isinstance(module, cls) for module in model.modules())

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
    model = _internals.uncompiled(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _internals.uncompiled(model.module), ("_orig_mod", "module")
    return model, ("_orig_mod",)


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

"""Models that are replicated or sharded over workers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._measuring import merging
from tb_layerview._measuring.torch_adapter import ADAPTER, own_share
from tb_layerview._session.session import Session
from tb_layerview._session.worker_group import WorkerGroup
from tb_layerview.torch import _internals
from tb_layerview.torch._checks import layer_norms

_FLATTENED = "FullyShardedDataParallel flattens the parameters. Shard the model with fully_shard instead."


def unwrap(model: Any, kinds: frozenset[str], session: Session, prefix: str) -> tuple[Any, frozenset[str]]:
    """The user's own module, so that paths are as in one process, and the kinds that it can give."""
    model = _internals.uncompiled(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = _internals.uncompiled(model.module)
    flattening = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if flattening and any(isinstance(module, flattening) for module in model.modules()):
        session.notes.missing(sorted(kinds - {"activations"}), _FLATTENED, prefix or None)
        kinds &= {"activations"}
    return model, kinds


def job_norms(
    group: WorkerGroup | None, gradients: Mapping[str, Any]
) -> tuple[list[str], NDArray[np.float64]]:
    """As `layer_norms`. Of sharded gradients only the chief learns them; the others get none."""
    if not any(hasattr(gradient, "placements") for gradient in gradients.values()):
        return layer_norms(gradients)
    counts_whole_ones = group is None or group.rank == 0
    shares = {}
    for path, gradient in gradients.items():
        share = own_share(gradient) if ADAPTER.is_spread(gradient) else ADAPTER.native(gradient)
        counted = share.numel() and (counts_whole_ones or ADAPTER.is_spread(gradient))
        shares[path] = share if counted else share.new_zeros(1)
    layers, own = layer_norms(shares)
    norms = merging.norms(group, own.tolist()) if group else own.tolist()
    return (layers, np.array(norms)) if norms else ([], np.empty(0))

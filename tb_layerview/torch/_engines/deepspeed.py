"""DeepSpeed, which keeps the gradients and the float32 weights to itself, and makes the updates.

Only ZeRO-3 has public accessors that do not gather. The other names that are used are all here.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from tb_layerview._core import patches
from tb_layerview._core.kinds import GRADIENTS
from tb_layerview._core.patches import Function
from tb_layerview._core.tree import Node
from tb_layerview.torch._engines.base import OF_WEIGHTS, Engine, Pending, around, inside, share, stand_in

_MODEL_PARALLEL = "DeepSpeed's pipeline, tensor and expert parallelism give the workers different weights."
_MUON = "under Muon, DeepSpeed replaces the gradients by the updates."


def find(model: Any) -> DeepSpeed | None:
    library = sys.modules.get("deepspeed")
    if library is None or not library.comm.is_initialized():
        return None
    engines = inside(model, library.DeepSpeedEngine) or around(model, library.DeepSpeedEngine)
    # A notebook may have made several for one model. Only the latest is linked to its parameters.
    return DeepSpeed(model, library, max(engines, key=_is_linked)) if engines else None


class DeepSpeed(Engine):
    hides_gradients = True

    def __init__(self, model: Any, library: Any, engine: Any) -> None:
        super().__init__(model)
        self._library, self._engine, self._optimizer = library, engine, engine.optimizer
        self.gathers = engine.zero_optimization_partition_weights() or engine.has_moe_layers
        self._offloads = engine.zero_offload_optimizer() is not None
        self._updating = False
        own = set(map(id, model.parameters()))
        self._others = {name: x for name, x in engine.module.named_parameters() if id(x) not in own}
        names = ("bit16_groups", "bf16_groups", "fp16_groups")
        groups: list[list[Any]] = next(
            filter(None, (getattr(self._optimizer, name, None) for name in names)), []
        )
        self._trained = {id(weight): weight for group in groups for weight in group}
        """By an optimizer of DeepSpeed's. In float32 without ZeRO there is none around the user's."""
        self._masters = {} if engine.zero_optimization() else _masters(self._optimizer, groups)
        if engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1:
            self.give_up(OF_WEIGHTS, _MODEL_PARALLEL)
            self.gathers = True
        if engine.zero_optimization() and "muon" in type(engine.basic_optimizer).__name__.lower():
            self.give_up([GRADIENTS], _MUON)

    def weight_node(self, layer: Any, name: str, weight: Any, path: str) -> Node | None:
        if id(weight) in self._trained or hasattr(weight, "ds_shape"):
            dtype = torch.float32 if id(weight) in self._trained else weight.dtype
            weight = stand_in(_shape(weight), dtype, weight.requires_grad)
        return super().weight_node(layer, name, weight, path)

    def held(self, optimizer: Any) -> list[Any]:
        ours = optimizer is self._optimizer or optimizer is self._engine.basic_optimizer
        return list(self._trained.values()) if ours and self._trained else super().held(optimizer)

    def pending(self) -> Pending | None:
        if not self._updating:
            return None
        skips = self._engine.fp16_enabled() or bool(self._scaler())
        return Pending(self._engine.gradient_clipping(), skips, self.gradients(self._others))

    def around_updates(self, wrapper: Function) -> contextlib.AbstractContextManager[None]:
        def update(call: Function, *args: Any, **kwargs: Any) -> Any:
            scaler, self._updating = self._scaler(), True
            scale = scaler.get_scale() if scaler else getattr(self._optimizer, "loss_scale", 1.0)
            if self._offloads:  # The gradients may still be on their way to the host.
                self._library.get_accelerator().synchronize()
            try:
                return wrapper(functools.partial(call, *args, **kwargs), self._engine.basic_optimizer, scale)
            finally:
                self._updating = False

        # Fabric calls this past the engine.
        return (
            patches.around_method(self._optimizer, "step", update)
            if self._trained
            else contextlib.nullcontext()
        )

    def before_clipping(self, listener: Function) -> contextlib.AbstractContextManager[None]:
        def clip(call: Function) -> Any:
            listener()
            return call()

        return patches.around_method(self._engine, "clip_fp32_gradients", clip)

    def _scaler(self) -> Any:
        return getattr(self._optimizer, "torch_autocast_gradscaler", None)

    def _value(self, weight: Any) -> Any:
        trained = id(weight) in self._trained
        if hasattr(weight, "ds_tensor"):
            own = self._library.utils.safe_get_local_fp32_param(weight) if trained else None
            return self._partition(weight, weight.ds_tensor if own is None else own)
        if trained and hasattr(weight, "_hp_mapping") and weight.dtype != torch.float32:
            own = weight._hp_mapping.get_hp_fragment() if weight._hp_mapping else torch.empty(0)
            return share(own, weight.shape, weight._dp_group)
        return self._masters.get(id(weight), weight)

    def _gradient(self, weight: Any) -> Any:
        if (self._trained and not self._updating) or not weight.requires_grad:
            return None
        if id(weight) in self._trained and hasattr(weight, "ds_tensor"):
            return self._partition(weight, self._library.utils.safe_get_local_grad(weight))
        if id(weight) in self._trained and hasattr(weight, "_hp_mapping"):
            return share(_fragment_of_gradient(weight), weight.shape, weight._dp_group)
        return weight.grad

    def _partition(self, weight: Any, own: Any) -> Any:
        """Under ZeRO-3 the last ones are padded. What was offloaded must not pile up on the device."""
        group, size = weight.ds_process_group, weight.ds_tensor.ds_numel
        own = own.reshape(-1)[: max(weight.ds_numel - dist.get_rank(group) * size, 0)]
        return share(own.cpu() if self._offloads else own, weight.ds_shape, group)


def _shape(weight: Any) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def _is_linked(engine: Any) -> bool:
    links = (getattr(x, "_z3_optimizer", getattr(x, "_zero_optimizer", None)) for x in engine.parameters())
    return any(link is engine.optimizer for link in links)


def _fragment_of_gradient(weight: Any) -> Any:
    if (mapping := weight._hp_mapping) is None:
        return weight.new_empty(0)
    own, address = mapping.get_lp_grad_fragment(weight._index_in_param_group), mapping.lp_fragment_address
    return own.reshape(-1).narrow(0, address.start, address.numel) if own.numel() == weight.numel() else own


def _masters(optimizer: Any, groups: list[list[Any]]) -> dict[int, Any]:
    """Without ZeRO, every worker has the whole float32 weights: one by one, or each group in a row."""
    found: dict[int, Any] = {}
    for i, group in enumerate(groups):
        if hasattr(optimizer, "fp32_groups_flat"):
            masters = optimizer.fp32_groups_flat[i].detach().split([weight.numel() for weight in group])
        else:
            masters = getattr(optimizer, "fp32_groups", groups)[i]
        found |= {id(x): master.detach().view(x.shape) for x, master in zip(group, masters, strict=True)}
    return found

"""Weights that are DTensors: `fully_shard`, and tensor and sequence parallelism.

The private names of `fully_shard` that are used are all here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tb_layerview._measuring.torch_adapter import is_distributed, is_first_mesh
from tb_layerview.torch._engines.base import Engine, inside, loaded


def find(model: Any) -> Meshes | None:
    units = inside(model, loaded("torch.distributed._composable.fsdp", "FSDPModule")) or inside(
        model, loaded("torch.distributed.fsdp", "FSDPModule")
    )
    return Meshes(model, units) if units or any(map(is_distributed, model.parameters())) else None


class Meshes(Engine):
    gathers = True

    def __init__(self, model: Any, units: list[Any]) -> None:
        super().__init__(model)
        self._managed: dict[int, list[Any]] = defaultdict(list)
        """By the `id` of a module: the records that `fully_shard` keeps of its parameters."""
        first_batch = []
        for state in (unit._get_fsdp_state() for unit in units):
            groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
            for record in (each for group in filter(None, groups) for each in group.fsdp_params):
                for module in (record._module_info.module, *record._module_info.shared_modules):
                    self._managed[id(module)].append(record)
                if record.is_dtensor:  # The last axis of its mesh is the tensor-parallel one.
                    first_batch.append(not any(record.sharded_param.device_mesh.get_coordinate()[:-1]))
        for module in model.modules():
            if getattr(module, "_is_fsdp_managed_module", False):
                self.reduces = self.hides_gradients = True
            else:
                weights = filter(is_distributed, module.parameters(recurse=False))
                first_batch += [is_first_mesh(weight.device_mesh) for weight in weights]
        self.splits_layers, self.has_first_batch = bool(first_batch), all(first_batch)

    def weights(self, layer: Any) -> Iterable[tuple[str, Any]]:
        """During a pass, and after an evaluation, a module holds gathered copies."""
        records = self._managed.get(id(layer), ())
        shards = {id(getattr(each, "_unsharded_param", None)): each.sharded_param for each in records}
        return [(name, shards.get(id(weight), weight)) for name, weight in super().weights(layer)]

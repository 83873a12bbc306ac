"""The little of a run that fits one screen, for the text report and for notebooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tb_layerview._core import scalar_roles
from tb_layerview._core.paths import natural_key
from tb_layerview._core.series import ScalarKey
from tb_layerview._runs.log import RunLog

_FIRST_SETTINGS = (
    "model",
    "optimizer",
    "optim",
    "learning_rate",
    "lr",
    "batch_size",
    "per_device_train_batch_size",
    "precision",
    "lr_scheduler_type",
    "weight_decay",
    "backend",
)
_ROLES = (scalar_roles.LOSS, scalar_roles.METRIC, scalar_roles.NORM, scalar_roles.RATE, scalar_roles.TIMING)
_SPEEDS = ("runtime", "_per_second", "flos")
"""A trainer logs these among its metrics."""


def main_settings(config: Mapping[str, Any]) -> list[str]:
    """Each as "name=value", the usual ones first."""
    names = [*(name for name in _FIRST_SETTINGS if name in config), *config]
    return [f"{name}={config[name]}" for name in dict.fromkeys(names)]


def main_metrics(log: RunLog) -> list[ScalarKey]:
    """One view of each scalar in each split: the losses, the other results, and then the rest."""
    losses = scalar_roles.main_losses(log.roles)

    def rank(key: ScalarKey) -> tuple[object, ...]:
        role = scalar_roles.TIMING if key.name.endswith(_SPEEDS) else log.roles[key.name].role
        place = _ROLES.index(role) if role in _ROLES else len(_ROLES)
        return key.name not in losses, place, natural_key(key.name), log.splits.index(key.split)

    def preference(key: ScalarKey) -> tuple[bool, bool]:
        # Of a pass over held-out data only the total matters. Of training, the batches show the most.
        return key.view != ("batch" if key.split == "train" else "epoch"), key.view == "running"

    chosen: dict[tuple[str, str], ScalarKey] = {}
    for key in sorted(log.scalar_keys, key=preference):
        if log.scalar_pieces(key):
            chosen.setdefault((key.name, key.split), key)
    return sorted(chosen.values(), key=rank)

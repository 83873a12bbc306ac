"""The little of a run that fits one screen, for the text report and for notebooks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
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
_RESULT = re.compile(r"(^|_)(reward|return|accuracy|acc|score|f1|auc|bleu|perplexity|error|wer)$", re.I)


def main_settings(config: Mapping[str, Any]) -> list[str]:
    """Each as "name=value", the usual ones first."""
    names = [*(name for name in _FIRST_SETTINGS if name in config), *config]
    return [f"{name}={config[name]}" for name in dict.fromkeys(names)]


def notes(log: RunLog) -> list[str]:
    return [f"{note.path}: {note.reason}" if note.path else note.reason for note in log.notes]


def by_interest(log: RunLog, keys: Iterable[ScalarKey]) -> list[ScalarKey]:
    """The losses, the results, the other metrics, then norms, rates and timings; constants last."""
    losses = scalar_roles.main_losses(log.roles)

    def rank(key: ScalarKey) -> tuple[object, ...]:
        role = scalar_roles.TIMING if key.name.endswith(_SPEEDS) else log.roles[key.name].role
        place = _ROLES.index(role) if role in _ROLES else len(_ROLES)
        values, is_main = log.scalars(key).values, key.name in losses
        constant = not is_main and len(values) > 1 and bool((values == values[0]).all())
        is_result = _RESULT.search(key.name.rpartition("/")[2])
        return not is_main, constant, place, not is_result, natural_key(key.name), log.splits.index(key.split)

    return sorted(keys, key=rank)


def main_metrics(log: RunLog) -> list[ScalarKey]:
    """One view of each scalar in each split."""

    def preference(key: ScalarKey) -> tuple[bool, bool]:
        # Of a pass over held-out data only the total matters. Of training, the batches show the most.
        return key.view != ("batch" if key.split == "train" else "epoch"), key.view == "running"

    chosen: dict[tuple[str, str], ScalarKey] = {}
    for key in sorted(log.scalar_keys, key=preference):
        if log.scalar_pieces(key):
            chosen.setdefault((key.name, key.split), key)
    return by_interest(log, chosen.values())

"""Every private name of Lightning that is used. The tests in tests/trainers/ notice a change."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

AFTER_BATCH, AFTER_EPOCH = "on_batch_end", "reset_results"
"""Methods of the `collector`, which run after all hooks have logged and before their values are cleared."""


class Value(NamedTuple):
    """One name that `self.log` was given in one hook."""

    key: str
    name: str
    loader: int
    of_batch: Any
    """A new tensor each time it is logged."""
    of_epoch: Any


def callback_classes() -> tuple[type, ...]:
    """Lightning comes under two names, and each of its trainers takes only its own callbacks."""
    installed = [module for package, module in _PACKAGES.items() if importlib.util.find_spec(package)]
    return tuple(importlib.import_module(module).Callback for module in installed or ["lightning.pytorch"])


def collector(trainer: Any) -> Any:
    return trainer._logger_connector


def logged(trainer: Any) -> Iterator[Value]:
    """Only what Lightning has already computed is read, so no worker is made to wait for another."""
    for key, result in (trainer._results or {}).items():
        if not result.has_reset:
            meta = result.meta
            loader = (meta.dataloader_idx or 0) if meta.add_dataloader_idx else 0
            of_batch = result._forward_cache if meta.on_step else None
            yield Value(key, meta.name, loader, of_batch, result._computed if meta.on_epoch else None)

"""What can be told about a run from its model."""

from __future__ import annotations

from typing import Any

import keras

from tb_layerview._core.guard import attempt
from tb_layerview._recorder.caller import Caller
from tb_layerview._session.arguments import check_config
from tb_layerview.keras import _internals
from tb_layerview.keras._curves import on_host

_OPTIMIZER_SETTINGS = (
    "weight_decay", "momentum", "clipnorm", "global_clipnorm", "clipvalue", "gradient_accumulation_steps",
)  # fmt: skip


def iterations(model: Any) -> int:
    """The batches that the model's optimizer has seen; 0 without a Keras optimizer."""
    with attempt():
        return int(on_host(_internals.batch_counter(model.optimizer).value))
    return 0


def config(model: Any, caller: Caller) -> dict[str, Any]:
    found: dict[str, Any] = {"model": model.name, "backend": keras.config.backend()}
    policies = [layer.dtype_policy.name for layer in (model, *_internals.children(model))]
    found["precision"] = next((name for name in policies if name.startswith("mixed")), policies[0])
    if batch_size := _batch_size(caller):
        found["batch_size"] = batch_size
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer is not None:
        found["optimizer"] = type(optimizer).__name__
        with attempt():  # A custom optimizer need not have a config.
            settings = optimizer.get_config()
            found.update((name, settings[name]) for name in _OPTIMIZER_SETTINGS if settings.get(name))
            rate = settings["learning_rate"]
            found["learning_rate"] = float(f"{rate:.7g}") if isinstance(rate, float) else rate["class_name"]
    return check_config(found)


def _batch_size(caller: Caller) -> int | None:
    with attempt():
        return int(caller.variable("batch_size") or caller.variable("epoch_iterator").data_adapter.batch_size)
    return None

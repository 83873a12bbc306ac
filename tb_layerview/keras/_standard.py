"""What the stock callback would write for TensorBoard's own tabs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tb_layerview._events import standard
from tb_layerview._events.storage import locate
from tb_layerview._record import points
from tb_layerview._record.recording import Recording
from tb_layerview.keras._caller import Caller
from tb_layerview.keras._graph import write_graph


class Standard:
    """Writes nothing where a stock callback does, and claims that one's directories for the run."""

    def __init__(self, recording: Recording, caller: Caller) -> None:
        self._recording = recording
        self.left_to_stock = any(
            isinstance(callback, keras.callbacks.TensorBoard) and _same(callback.log_dir, recording)
            for callback in getattr(caller.variable("callbacks"), "callbacks", ())
        )
        if self.left_to_stock:
            recording.companions.claim("")

    def epoch(self, split: str, values: Mapping[str, Any], epoch: int) -> None:
        if values and not self.left_to_stock:
            flat = {f"epoch_{n}": x for name, value in values.items() for n, x in points.expand(name, value)}
            self._recording.companions.events(split, lambda: standard.frame_scalars(flat, epoch))

    def graph(self, model: Any) -> None:
        if not self.left_to_stock:
            with self._recording.guard("Cannot write the model's graph"):
                write_graph(self._recording, model)


def _same(log_dir: str, recording: Recording) -> bool:
    if recording.log_dir.appendable:
        return "://" not in log_dir and locate(log_dir) == recording.log_dir
    return log_dir.rstrip("/") == str(recording.log_dir)

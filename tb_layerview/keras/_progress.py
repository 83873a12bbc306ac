"""How far each model object has come in each `log_dir`, and which step its weights are of."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from tb_layerview._events.storage import Location
from tb_layerview._measuring.dispatch import is_spread
from tb_layerview.keras._curves import on_host


@dataclass
class Progress:
    run: str
    step: int
    epoch_ends: dict[int, int] = field(default_factory=dict)
    """Their steps, by a digest of the weights. Early stopping or the user may bring those back."""

    def end_epoch(self, model: Any) -> None:
        self.epoch_ends[_digest(model)] = self.step

    def step_of_weights(self, model: Any) -> int:
        return self.epoch_ends.get(_digest(model), self.step)


recorded: weakref.WeakKeyDictionary[Any, dict[Location, Progress]] = weakref.WeakKeyDictionary()


def _digest(model: Any) -> int:
    """Of a few small weights. If training leaves those as they are, the latest epoch has it."""
    smallest = sorted(model.trainable_weights, key=lambda weight: math.prod(weight.shape))[:4]
    return hash(tuple(on_host(weight.value).tobytes() for weight in smallest if not is_spread(weight.value)))

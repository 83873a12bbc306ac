"""What a scalar is, and which model it is of. Only this file guesses either from a name."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tb_layerview._core import paths

LOSS, RATE, NORM, TIMING, METRIC = ROLES = ("loss", "rate", "norm", "timing", "metric")

# The names of the scalars that the engine adds.
LEARNING_RATE, GRADIENT_NORM, STEP_TIME, OVERHEAD = "learning_rate", "gradient_norm", "step_time", "overhead"

_PHRASES = {
    RATE: ("learning rate", "lr"),
    NORM: ("gradient norm", "grad norm"),
    TIMING: ("step time", "overhead"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "test"}


@dataclass(frozen=True)
class ScalarRole:
    role: str = METRIC
    model: str = ""
    """The path of the model that it is of; "" for the whole run."""
    held_out: bool = False
    """Whether it is of data that is not trained on, whichever split it was logged to."""

    @property
    def is_training_loss(self) -> bool:
        return self.role == LOSS and not self.held_out


def from_name(name: str, models: Collection[str] = ()) -> ScalarRole:
    """For a user's scalar, and for any in a log that stores no roles. `models` are their paths."""
    words = re.split(r"[/_ -]", name.lower())
    text = f" {' '.join(words)} "
    if "loss" in words and not {"scale", "weight"}.intersection(words):
        role = LOSS
    else:
        role = next((r for r, phrases in _PHRASES.items() if any(f" {p} " in text for p in phrases)), METRIC)
    model = next((above for above in paths.lineage(paths.parent(name)) if above in models), "")
    return ScalarRole(role, model, not _HELD_OUT.isdisjoint(words))


def main_losses(roles: Mapping[str, ScalarRole], model: str = "") -> list[str]:
    """The names whose sum is a model's training loss.

    Its own losses go before those of the whole run, and a plain "loss" stands for any parts beside it.
    """
    for owner in (model, ""):
        names = [n for n, r in roles.items() if r.is_training_loss and (r.model == owner or not model)]
        if names:
            total = paths.join(owner, LOSS)
            return [total] if total in names else names
    return []

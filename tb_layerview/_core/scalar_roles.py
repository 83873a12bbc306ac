"""What a scalar is, and which model it is of. Only this file guesses either from a name."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tb_layerview._core import paths

LOSS, RATE, NORM, TIMING, METRIC = "loss", "rate", "norm", "timing", "metric"

# The names of the scalars that the engine adds.
LEARNING_RATE, GRADIENT_NORM, STEP_TIME, OVERHEAD = "learning_rate", "gradient_norm", "step_time", "overhead"
UNCLIPPED_NORM = "unclipped_gradient_norm"

# Only these exact names: "grad_norm" may be of one layer, or still be multiplied by a loss scale.
_EXACT = {GRADIENT_NORM: NORM, STEP_TIME: TIMING, OVERHEAD: TIMING}
_RATE = re.compile(r"(^|/)(learning[_ -]?rate|lr)( \(\d+\))?(/|$)", re.IGNORECASE)
HELD_OUT = {"val", "valid", "validation", "eval", "test"}
_INDEX = re.compile(r"/[0-9]+$")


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
    words = set(re.split(r"[/_ -]", name.lower()))
    held_out = not HELD_OUT.isdisjoint(words)
    model = next((above for above in paths.lineage(paths.parent(name)) if above in models), "")
    if "loss" in words and words.isdisjoint(("scale", "weight")) and not (held_out and is_best_so_far(name)):
        role = LOSS
    elif _RATE.search(name):
        role = RATE
    else:
        role = _EXACT.get(name.removeprefix(f"{model}/"), METRIC)
    return ScalarRole(role, model, held_out)


def resolve(name: str, stored: Mapping[str, ScalarRole], models: Collection[str]) -> ScalarRole:
    """The role of a scalar in a log. The elements of a vector have the vector's."""
    while name not in stored and is_element(name):
        name = paths.parent(name)
    return stored.get(name) or from_name(name, models)


def is_best_so_far(name: str) -> bool:
    """Such a value starts at infinity, which is no sign of a fault."""
    return not {"best", "min", "lowest"}.isdisjoint(re.split(r"[/_ -]", name.lower()))


def is_element(name: str) -> bool:
    """Whether it is named as the elements of a vector are: name/0, name/1, ..."""
    return bool(_INDEX.search(name))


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

"""The kinds of tensor that are recorded: one table for the recorder, the reader, the server and the tab."""

from __future__ import annotations

from dataclasses import dataclass

from tb_layerview._core.series import check_choice


@dataclass(frozen=True)
class Kind:
    name: str
    of_weights: bool
    """Whether each weight has one. Otherwise each output of a layer has."""
    needs_optimizer: bool
    inside_step: bool
    """Whether it exists only while a step runs, so that it cannot be had from outside."""


_ROWS = (
    Kind("weights", of_weights=True, needs_optimizer=False, inside_step=False),
    Kind("gradients", of_weights=True, needs_optimizer=True, inside_step=True),
    Kind("updates", of_weights=True, needs_optimizer=True, inside_step=False),
    Kind("activations", of_weights=False, needs_optimizer=False, inside_step=True),
)
TABLE = {kind.name: kind for kind in _ROWS}
KINDS = tuple(TABLE)
"""The names, in the order in which they are shown."""
WEIGHTS, GRADIENTS, UPDATES, ACTIVATIONS = KINDS


def check_kinds(kinds: object) -> frozenset[str]:
    """A user's `kinds` argument: one kind or several."""
    given = kinds if isinstance(kinds, (list, tuple, set, frozenset)) else [kinds]
    return frozenset(check_choice(kind, KINDS, "each of kinds") for kind in given)

"""Reads the paths of a pytree as those of a model: Flax's collections fall away, and layers get an order."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tb_layerview._core import paths

_STATE = "batch_stats"
# At the top of a tree, or below a model's name.
_COLLECTION = re.compile(f"(?:([^/]+)/)??(params|intermediates|{_STATE})/(.+/.+)")
_CALL = re.compile(r"(?:(.+)/)?__call__/(\d+)(?:/(.+))?")


class Renamed(NamedTuple):
    paths: dict[str, str]
    """The model's path for each of the tree's."""
    states: set[str]
    """The model's paths of moving statistics."""

    @property
    def changed(self) -> bool:
        return any(own != path for own, path in self.paths.items())


def unchanged(own: Iterable[str]) -> Renamed:
    return Renamed({path: path for path in own}, set())


def renamed(own: Iterable[str]) -> Renamed:
    """Nothing changes unless Flax is in use, or where two paths would become one."""
    found = unchanged(own)
    for path in found.paths if "flax" in sys.modules else ():
        new = path
        if (match := _COLLECTION.fullmatch(path)) and match[1] != "opt_state":
            model, collection, below = match.groups("")
            new = paths.join(model, below)
            found.states.update([new] if collection == _STATE else [])
        if match := _CALL.fullmatch(new):
            new = _of_call(*match.groups(""))
        found.paths[path] = new
    if len(set(found.paths.values())) < len(found.paths):
        return unchanged(found.paths)
    return found


def _of_call(layer: str, call: str, output: str) -> str:
    layer = layer if call == "0" else paths.join(layer, f"call_{call}")
    name = "" if output == "0" else f"output_{output}" if output.isdigit() else output
    return paths.join(layer, name) or "output"


def in_order(own: Sequence[str]) -> list[str]:
    """The paths as the tree has them. Siblings that JAX has sorted as text are put in natural order."""
    children: dict[str, dict[str, None]] = {}
    for path in own:
        for above in paths.lineage(path):
            children.setdefault(paths.parent(above), {})[above] = None
    rank: dict[str, int] = {}
    for siblings in map(list, children.values()):
        ordered = sorted(siblings, key=paths.natural_key) if siblings == sorted(siblings) else siblings
        rank.update((path, i) for i, path in enumerate(ordered))
    return sorted(own, key=lambda path: [rank[above] for above in paths.lineage(path)][::-1])

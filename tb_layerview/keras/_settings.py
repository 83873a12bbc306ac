"""The callback's arguments, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from tb_layerview._core.errors import ArgumentError
from tb_layerview._core.paths import PathFilter
from tb_layerview._session.options import RunOptions


@dataclass(frozen=True)
class Settings:
    run: RunOptions
    every: int | None
    """Batches to a scalar point; None for epochs only."""
    kinds: frozenset[str]
    selection: PathFilter
    write_graph: bool


def parse_update_freq(value: object) -> int | None:
    if isinstance(value, str) and value.strip().lower() in ("batch", "epoch"):
        return 1 if value.strip().lower() == "batch" else None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    raise ArgumentError(
        f"update_freq must be 'batch', 'epoch' or a number of batches above 0; got {value!r}."
    )

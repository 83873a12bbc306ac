"""One histogram for several calls of a layer, without keeping their outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram, with_statistics
from tb_layerview._core.tally import Tally
from tb_layerview._measuring import units
from tb_layerview._measuring.dispatch import pieces_of
from tb_layerview._measuring.measure import unmasked

_MOST_CALLS = 256


class Call(NamedTuple):
    """What is kept of one output."""

    grid: Grid
    tally: Tally
    counts: tuple[units.Counts, ...]


def measure(output: Any, function: str | None, axis: int, mask: Any = None, *, stable: bool = False) -> Call:
    """`mask` is false at the positions to leave out. A `stable` output stays as it is until it is pooled."""
    output = unmasked(output, mask)
    counts = units.count(output, function, axis)
    return Call(*histogram.planned_tally(pieces_of(output)), (counts,) if counts else ())


def append(calls: list[Call], call: Call) -> None:
    """Keeps the list short, for a cell that is called at every position of a sequence."""
    calls.append(call)
    if len(calls) >= _MOST_CALLS:
        calls[:] = [_merged(calls)]


def pooled(calls: Mapping[str, Sequence[Call]], guard: Guard) -> dict[str, Histogram]:
    """A histogram for each path, of all its calls."""
    found = {}
    for path, own in calls.items():
        with guard("Cannot read the activations", path):
            whole = _merged(own)
            statistics = units.verdict(whole.counts)._asdict()
            found[path] = with_statistics(histogram.finish(whole.tally, whole.grid), **statistics)
    return found


def _merged(calls: Sequence[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    sketch = tally.merge([replace(call.tally, below=np.zeros(1, np.int64)) for call in calls]).sketch
    grid = Grid.spanning(*histogram.plan([sketch]))
    counts = tuple(each for call in calls for each in call.counts)
    return Call(grid, tally.merge([_on(grid, call) for call in calls]), counts)


def _on(grid: Grid, call: Call) -> Tally:
    """Only tallies on one grid merge. One from another grid is counted anew, from its sketch."""
    own = call.tally
    if call.grid == grid:
        return own
    share = own.sketch.astype(np.float64).searchsorted(grid.edges()) / max(len(own.sketch), 1)
    below = np.rint(share * own.moments.n).astype(np.int64)
    return replace(own, below=below, estimated=own.estimated or len(own.sketch) < own.moments.n)

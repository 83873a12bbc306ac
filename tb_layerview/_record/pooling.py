"""One histogram for several calls of a layer, without keeping their outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tb_layerview._arrays import units
from tb_layerview._arrays.dispatch import pieces_of
from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.histogram import Histogram, with_statistics
from tb_layerview._core.tally import Tally

_MOST_CALLS = 256


class Call(NamedTuple):
    """What is kept of one output."""

    grid: Grid
    tally: Tally
    counts: tuple[units.Counts, ...]


def measure(output: Any, function: str | None, axis: int, grid: Grid | None) -> Call:
    """Only tallies on one grid merge, so later calls of a layer pass the grid of the first."""
    pieces = pieces_of(output)
    if grid is None:
        grid, total = histogram.planned_tally(pieces)
    else:
        total = histogram.tally_pieces(pieces, grid)
    counts = units.count(output, function, axis)
    return Call(grid, total, (counts,) if counts else ())


def append(calls: list[Call], call: Call) -> None:
    """Keeps the list short, for a cell that is called at every position of a sequence."""
    calls.append(call)
    if len(calls) >= _MOST_CALLS:
        calls[:] = [_merged(calls)]


def pooled(calls: Sequence[Call]) -> Histogram:
    whole = _merged(calls)
    return with_statistics(histogram.finish(whole.tally, whole.grid), **units.verdict(whole.counts)._asdict())


def _merged(calls: Sequence[Call]) -> Call:
    counts = tuple(each for call in calls for each in call.counts)
    return Call(calls[0].grid, tally.merge([call.tally for call in calls]), counts)

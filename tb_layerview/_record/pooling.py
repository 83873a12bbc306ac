"""One histogram for several calls of a layer, without keeping their outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tb_layerview._arrays import units
from tb_layerview._arrays.dispatch import pieces_of
from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.histogram import Histogram
from tb_layerview._core.tally import Tally
from tb_layerview._record.measure import with_statistics


class Call(NamedTuple):
    """What is kept of one output."""

    grid: Grid
    tally: Tally
    counts: units.Counts | None


def measure(output: Any, function: str | None, axis: int, grid: Grid | None) -> Call:
    """Only tallies on one grid merge, so later calls of a layer pass the grid of the first."""
    pieces = pieces_of(output)
    if grid is None:
        grid, total = histogram.planned_tally(pieces)
    else:
        total = histogram.tally_pieces(pieces, grid)
    return Call(grid, total, units.count(output, function, axis))


def pooled(calls: Sequence[Call]) -> Histogram:
    whole = histogram.finish(tally.merge([call.tally for call in calls]), calls[0].grid)
    return with_statistics(whole, **units.verdict([c.counts for c in calls if c.counts])._asdict())

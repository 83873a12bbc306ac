"""From a row that `reduction` made on a device to a summary on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import tally
from tb_layerview._core.grid import LANDMARKS, MAGNITUDE_BINS, TAIL_BINS, Grid
from tb_layerview._core.tally import SKETCH, Moments, Tally
from tb_layerview._measuring import drift, summaries, units
from tb_layerview._measuring.parts import Reading
from tb_layerview._measuring.reduction import EDGES, RADIX, Layout, Plan
from tb_layerview._measuring.summaries import Summary

_LANDMARKS = LANDMARKS[np.dtype(np.float64)]


def decode(row: NDArray[Any], layout: Layout, masked: bool, given: Grid | None) -> Reading:
    moved = len(drift.positions(layout.span, layout.size)) if layout.span else 0
    columns, sums, sketch, sample, digits = _split(
        row.astype(np.float64), len(Plan._fields), 2, SKETCH, moved
    )
    high_digits, low_digits = digits.astype(np.int64).reshape(2, -1)
    integers = high_digits * RADIX + low_digits
    size = int(integers[-1]) * layout.row if masked else layout.size
    ranks, (not_positive, zeros), below, flagged = _split(
        integers[: len(integers) - masked], len(_LANDMARKS), 2, EDGES
    )

    plan, n = Plan(*columns.tolist()), int(below[-1])
    grid = given or Grid(int(plan.first), math.frexp(plan.width)[1] - 1, int(plan.bins))
    below = np.concatenate([below[: TAIL_BINS + grid.bins], below[-TAIL_BINS:-1]])
    moments = tally.NO_MOMENTS
    if n:
        total, squares = sums.tolist()
        moments = tally.moments_about(
            n, plan.low, plan.high, plan.pivot, total, squares, 1 / plan.inverse_scale
        )

    # Some devices flush subnormals to zero, and so the landmarks next to it.
    ranks[MAGNITUDE_BINS + 1 :] = np.maximum(ranks[MAGNITUDE_BINS + 1 :], not_positive)
    magnitudes, sampled = np.diff(ranks), int(ranks[-1])
    if sampled < SKETCH:
        taken = np.arange(1, 2 * SKETCH, 2) * sampled // (2 * SKETCH)
        sketch = sketch[taken.searchsorted(np.arange(sampled))]
    estimated = layout.size > layout.sample and moments.min < moments.max
    if layout.size > layout.sample:
        magnitudes = _magnitudes(magnitudes, int(zeros), moments)
        sketch = _calibrated(sketch, grid, below, moments)

    summary = Summary(grid, Tally(size, moments, below, magnitudes, sketch, estimated))
    if given is None and plan.low == plan.high:
        # A single value gets the bin that it has on the host.
        grid = Grid.spanning(plan.low, plan.high)
        summary = Summary(grid, summaries.on_grid(summary, grid))
    counts = units.counts_of(flagged, size, layout.axis) if layout.axis else None
    return Reading((), summary, counts, sample.copy() if layout.span else None)


def _split(array: NDArray[Any], *lengths: int) -> list[NDArray[Any]]:
    return np.split(array, np.cumsum(lengths))


def _magnitudes(sample: NDArray[np.int64], zeros: int, moments: Moments) -> NDArray[np.int64]:
    """Zeros and the extremes are known. The other values are shared out as in the sample."""
    known = np.zeros_like(sample)
    for extreme in {moments.min, moments.max} - {0.0} if moments.n else ():
        known[_LANDMARKS.searchsorted(extreme, "right") - 1] += 1
    sample[MAGNITUDE_BINS] = 0
    cumulative = np.cumsum(sample if sample.any() else known)
    factor = (moments.n - zeros - known.sum()) / max(cumulative[-1], 1)
    known[MAGNITUDE_BINS] = zeros
    known += np.diff(np.rint(cumulative * factor).astype(np.int64), prepend=0)
    return known


def _calibrated(
    sketch: NDArray[np.float64], grid: Grid, below: NDArray[np.int64], moments: Moments
) -> NDArray[np.float64]:
    """The exact counts choose each rank's bin, and the sample only its place in there.

    That keeps the quantiles of a tensor whose sample is short because most of it is NaN.
    """
    n, low, high = moments[:3]
    if not n:
        return sketch
    wanted, edges = tally.sketch_ranks(n) + 0.5, grid.edges()
    bins, ranks = below.searchsorted(wanted), np.concatenate([[0], below, [n]])
    shares = (wanted - ranks[bins]) / np.diff(ranks)[bins]
    bounds = np.concatenate([[low], np.clip(edges, low, high), [high]])
    values = bounds[bins] * (1 - shares) + bounds[bins + 1] * shares
    starts = np.concatenate([[0], sketch.searchsorted(edges), [len(sketch)]])
    met = np.diff(starts)[bins]
    values[met > 0] = sketch[(starts[bins] + (shares * met).astype(np.int64))[met > 0]]
    return np.sort(np.clip(values, low, high))

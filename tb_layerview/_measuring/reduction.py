"""Reduces tensors to rows of numbers on their accelerator, in any library and without waiting.

The host cannot plan the bins without a wait, so the device plans them, from a sorted sample. It then
counts every element against them. Only the quantiles and the magnitudes rest on the sample.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.grid import LANDMARKS, MAX_BINS, TAIL_BINS, Grid, thresholds
from tb_layerview._core.grouping import in_groups
from tb_layerview._core.pieces import sample_positions
from tb_layerview._core.tally import SKETCH
from tb_layerview._measuring import drift, units
from tb_layerview._measuring.operations import Operations

SAMPLE = 2**17
CHUNK = 2**22
"""Elements in a block, and in each temporary where no compiler fuses them away."""
EDGES = MAX_BINS + 2 * TAIL_BINS
"""Those of the largest grid, and +Inf. A smaller grid repeats the edge at the end of its bulk."""
RADIX = 2**16
"""A count travels as two digits, which float32 holds exactly, so that all numbers take one transfer."""


class Layout(NamedTuple):
    """What the tensors of a block have in common, as `Part` describes it."""

    size: int
    dtype: np.dtype[Any]
    row: int
    """Elements that a chunk keeps together: those under one flag of the mask, or one of each unit."""
    axis: units.Axis | None
    span: drift.Span | None
    sample: int = SAMPLE


class Inputs(NamedTuple):
    """A block: tensors that are reduced together, as the rows of a matrix. With a mask there is one."""

    values: list[Any]
    before: list[Any] | None
    scale: float | None
    mask: Any
    edges: Any
    """`padded_edges` for each row, if the grids are given."""


class Plan(NamedTuple):
    """Columns with a row for each tensor."""

    low: Any
    high: Any
    inverse_scale: Any
    pivot: Any
    first: Any
    width: Any
    bins: Any


class Planned(NamedTuple):
    """All that follows from the samples, with a row for each."""

    ordered: Any
    plan: Plan
    edges: Any
    sketch: Any
    ranks: Any
    not_positive: Any


def padded_edges(grid: Grid, dtype: np.dtype[Any]) -> NDArray[Any]:
    edges = thresholds(grid, dtype)
    padding = np.full(MAX_BINS - grid.bins, edges[-TAIL_BINS])
    return np.concatenate([edges[:-TAIL_BINS], padding, edges[-TAIL_BINS:], [np.inf]], dtype=dtype)


def reduce(ops: Operations, layouts: tuple[Layout, ...], inputs: Sequence[Inputs]) -> list[Any]:
    """A table for each block, with a row for each of its tensors, which `decoding` reads."""
    return in_groups(
        list(zip(layouts, inputs, strict=True)),
        lambda block: (min(block[0].size, SAMPLE), block[0].dtype),
        lambda _, alike: _tables(ops, [_Block(ops, *block) for block in alike]),
    )


def joined(ops: Operations, arrays: Sequence[Any], axis: int = 0) -> Any:
    return arrays[0] if len(arrays) == 1 else ops.xp.concat(list(arrays), axis=axis)


class _Chunk(NamedTuple):
    values: Any
    """NaN where masked."""
    finite: Any
    sortable: Any
    """Libraries differ in where they put NaN, so here all that is not finite is +Inf."""


class _Block:
    def __init__(self, ops: Operations, layout: Layout, inputs: Inputs) -> None:
        self.ops, self.layout, self.inputs, self.rows = ops, layout, inputs, len(inputs.values)
        self._values, self._before = self._matrix(inputs.values), self._matrix(inputs.before)
        self.mask = None if inputs.mask is None else ops.integers(ops.xp.reshape(inputs.mask, (1, -1))) != 0
        self._only: _Chunk | None = None

    def after(self, earlier: Any) -> _Block:
        """Left to itself, a compiler may hold the temporaries of all blocks at once, and for both passes."""
        ops = self.ops
        return _Block(ops, self.layout, ops.after(self.inputs, earlier)) if ops.compiles else self

    def chunks(self) -> Iterator[_Chunk]:
        size, row = self.layout.size, self.layout.row
        step = size if self.ops.compiles else max(CHUNK // row, 1) * row
        if size <= step:
            self._only = self._only or self._chunk(0, size)
            yield self._only
        else:
            yield from (self._chunk(start, min(start + step, size)) for start in range(0, size, step))

    def at(self, positions: Any) -> Any:
        return self._read(lambda matrix: self.ops.take(matrix, positions))

    def sample(self) -> Any:
        """As `_Chunk.sortable`."""
        ops, (size, dtype, row, *_) = self.ops, self.layout
        if size <= SAMPLE:
            return joined(ops, [chunk.sortable for chunk in self.chunks()], 1)
        if self.mask is None:
            sample = self.at(ops.constant(sample_positions, size, SAMPLE))
            return ops.xp.where(abs(sample) < np.inf, sample, np.inf)
        # Drawn from the rows that are kept, which may be very few.
        ranks = ops.xp.cumsum(ops.integers(self.mask), -1)
        kept = ranks[:, -1:]
        wanted = ops.integers(ops.constant(_shares, SAMPLE, dtype) * ops.cast(kept, dtype)) + 1
        rows = ops.search(ranks, ops.xp.minimum(wanted, kept))[0]
        sample = self.at(rows * row + ops.constant(_columns, SAMPLE, row))
        return ops.xp.where((abs(sample) < np.inf) & (kept > 0), sample, np.inf)

    def _matrix(self, tensors: list[Any] | None) -> Any:
        return joined(self.ops, [self.ops.xp.reshape(x, (1, -1)) for x in tensors]) if tensors else None

    def _read(self, select: Callable[[Any], Any]) -> Any:
        values = self.ops.cast(select(self._values), self.layout.dtype)
        if self._before is not None:
            values = values - self.ops.cast(select(self._before), self.layout.dtype)
        return values if self.inputs.scale is None else values / self.inputs.scale

    def _chunk(self, start: int, stop: int) -> _Chunk:
        xp, row = self.ops.xp, self.layout.row
        values = self._read(lambda matrix: matrix[:, start:stop])
        if self.mask is not None:
            kept = xp.reshape(self.mask[:, start // row : stop // row], (-1, 1))
            values = xp.reshape(xp.where(kept, xp.reshape(values, (-1, row)), np.nan), (1, -1))
        finite = abs(values) < np.inf
        return _Chunk(values, finite, xp.where(finite, values, np.inf))


def _tables(ops: Operations, blocks: Sequence[_Block]) -> Iterator[Any]:
    """The blocks' samples have one length, so they share the sort and all that follows from it."""
    xp, dtype = ops.xp, blocks[0].layout.dtype
    firsts: list[tuple[Any, Any, Any]] = []
    for block in blocks:
        block = block.after(firsts[-1:])
        firsts.append((block.sample(), *_extremes(block)))
    samples, low, high = (joined(ops, column) for column in zip(*firsts, strict=True))
    ordered, plan, edges, sketch, ranks, not_positive = planned(ops, samples, low, high, dtype)

    start, table = 0, edges
    for block in blocks:
        rows, start = slice(start, start + block.rows), start + block.rows
        block = block.after(table)
        own = Plan(*(column[rows] for column in plan))
        given = block.inputs.edges
        sums, counts = _counted(block, own, edges[rows] if given is None else given, ordered[rows])
        size = [] if block.mask is None else [ops.count(block.mask)]
        span = block.layout.span
        moved = [block.at(ops.constant(drift.positions, span, block.layout.size))] if span else []
        integers = xp.concat([ranks[rows], not_positive[rows], *counts, *size], axis=1)
        digits = ops.cast(xp.concat([integers // RADIX, integers % RADIX], axis=1), dtype)
        table = xp.concat([*own, *sums, sketch[rows], *moved, digits], axis=1)
        yield table


def planned(ops: Operations, samples: Any, low: Any, high: Any, dtype: np.dtype[Any]) -> Planned:
    """`samples` are as `_Chunk.sortable`, and the extremes are those of the whole tensors."""
    ordered = ops.sort(samples)
    finite = ordered < np.inf
    sampled = ops.count(finite)
    plan = _plan(ops, ordered, finite, sampled, low, high, dtype)
    steps = ops.xp.minimum(ops.constant(_bulk_steps, dtype), plan.bins)
    edges = (plan.first + steps + ops.constant(_tail_steps, dtype) * plan.bins) * plan.width
    sketch = ops.take_each(ordered, ops.constant(_odd_numbers) * sampled // (2 * SKETCH))
    ranks = ops.search(ordered, ops.constant(_landmarks, dtype, ordered.shape[0]))
    return Planned(ordered, plan, edges, sketch, ranks, ops.count(ordered <= 0))


def _extremes(block: _Block) -> tuple[Any, Any]:
    ops = block.ops
    own = ((ops.min(c.sortable), ops.max(ops.xp.where(c.finite, c.values, -np.inf))) for c in block.chunks())
    lows, highs = zip(*own, strict=True)
    return functools.reduce(ops.xp.minimum, lows), functools.reduce(ops.xp.maximum, highs)


def _plan(
    ops: Operations, ordered: Any, finite: Any, sampled: Any, low: Any, high: Any, dtype: np.dtype[Any]
) -> Plan:
    """As `bulk_range` and `Grid.spanning` plan on the host, but with edges that `dtype` holds exactly."""
    xp, some = ops.xp, low <= high
    low, high = xp.where(some, low, 0.0), xp.where(some, high, 0.0)
    median = ops.take_each(ordered, sampled // 2)
    # Where one value fills most of a tensor, the bins are for the others.
    trim = (ops.count(finite & (ordered != median)) + 184) // 200
    left = ops.take_each(ordered, trim)
    right = ops.take_each(ordered, xp.maximum(sampled - 1 - trim, trim))
    spread, margin = left < right, right / 4 - left / 4
    left = xp.where(spread, xp.maximum(low, left - margin), low)
    right = xp.where(spread, xp.minimum(high, right + margin), high)

    # A logarithm is not exact on every device, so powers of two are looked up.
    powers = ops.constant(_powers, dtype, 1)
    resolution = 2.0 ** (4 - np.finfo(dtype).nmant)
    least = xp.maximum((right / 2 - left / 2) / (MAX_BINS / 2 - 1.5), xp.maximum(-left, right) * resolution)
    width = ops.take(powers, ops.count(powers < least)[:, 0])[:, None]
    first = xp.floor(left / width)
    exponent = ops.count(powers < xp.maximum(-low, high) / 4)
    inverse_scale = ops.take(ops.constant(_powers, dtype, -1), exponent[:, 0])[:, None]
    # The median is within one deviation of the mean, so nothing cancels in the variance.
    pivot = xp.minimum(median, high) * inverse_scale
    return Plan(low, high, inverse_scale, pivot, first, width, xp.floor(right / width) - first + 1)


def _counted(block: _Block, plan: Plan, edges: Any, ordered: Any) -> tuple[list[Any], list[Any]]:
    """The two sums for the moments; and the counts of zeros, below each edge, and for each unit."""
    ops, axis, whole = block.ops, block.layout.axis, block.layout.size <= SAMPLE
    totals: list[Any] = []
    for values, finite, sortable in block.chunks():
        offsets = ops.xp.where(finite, values * plan.inverse_scale - plan.pivot, 0.0)
        own = [ops.sum(offsets), ops.sum(offsets * offsets), ops.count(values == 0)]
        del offsets
        own += [] if whole else [ops.count_below(sortable, edges)]
        if axis:
            by_unit = ops.xp.reshape(values, (block.rows, -1, axis.length, axis.inner))
            own += [ops.count(flags, (1, 3))[:, 0, :, 0] for flags in units.flags(by_unit, axis.function)]
        totals = list(map(operator.add, totals, own)) if totals else own
    if whole:
        totals.insert(3, ops.search(ordered, edges))
    return totals[:2], totals[2:]


def _powers(dtype: np.dtype[Any], sign: int) -> NDArray[Any]:
    """Their eighths and their inverses are normal numbers, which no device flushes to zero."""
    limits = np.finfo(dtype)
    return np.ldexp(1.0, sign * np.arange(limits.minexp + 4, limits.maxexp - 1)).astype(dtype)


def _bulk_steps(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.clip(np.arange(EDGES) - (TAIL_BINS - 1), 0, MAX_BINS).astype(dtype)[None]


def _tail_steps(dtype: np.dtype[Any]) -> NDArray[Any]:
    tail = -Grid(0, 0, 1).edges()[: TAIL_BINS - 1]
    return np.concatenate([-tail, np.zeros(MAX_BINS + 1), tail[::-1], [np.inf]]).astype(dtype)[None]


def _landmarks(dtype: np.dtype[Any], rows: int) -> NDArray[Any]:
    return np.tile(LANDMARKS[dtype], (rows, 1))


def _odd_numbers() -> NDArray[np.int64]:
    return np.arange(1, 2 * SKETCH, 2, dtype=np.int64)[None]


def _shares(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return (sample_positions(2**24, count) / 2**24).astype(dtype)[None]


def _columns(count: int, row: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(row, size=count)

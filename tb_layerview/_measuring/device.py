"""Sends parts on an accelerator through `reduction` in blocks, and fetches all results at once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.grid import Grid
from tb_layerview._core.grouping import grouped
from tb_layerview._core.guard import attempt
from tb_layerview._measuring import decoding, parts, reduction
from tb_layerview._measuring.operations import Operations
from tb_layerview._measuring.parts import Part, Reading
from tb_layerview._measuring.reduction import Inputs, Layout

SMALL = 2**14
"""Up to this many elements, a place in the transfer is cheaper than a reduction."""
_MOST_COMPILED = 128
"""Tensors in one compiled program, which holds all their samples at once."""


class Request:
    """A part on its way to the host. Once it is reduced, its tensors are let go."""

    def __init__(self, part: Part, grid: Grid | None = None) -> None:
        """Without a `grid` the device plans one."""
        assert part.operations is not None
        self.operations, self.grid = part.operations, grid
        self.part: Part | None = part
        self.layout = layout_of(part)
        """None if the elements themselves travel."""
        self.masked = part.mask is not None
        self.arrays: list[Any] = [] if self.layout else [part.values, part.before, part.mask]
        """What is to be transferred, and afterwards what was."""
        self.row = 0
        self.error: Exception | None = None

    def reading(self) -> Reading:
        """After `fetch`, once. It raises what went wrong, so that a fault costs only the tensors it met."""
        if self.error is not None:
            raise self.error
        if self.layout:
            return decoding.decode(self.arrays[0][self.row], self.layout, self.masked, self.grid)
        assert self.part is not None
        values, before, mask = self.arrays
        return parts.read(replace(self.part, values=values, before=before, mask=mask, operations=None))


def layout_of(part: Part) -> Layout | None:
    """None for a part that is not reduced on a device."""
    dtype = part.operations.working_dtype(part.values) if part.operations and part.size > SMALL else None
    if dtype is None:
        return None
    row = part.axis.length * part.axis.inner if part.axis else 1
    if part.mask is not None:
        row = part.size // math.prod(part.mask.shape)
    return Layout(part.size, dtype, row, part.axis, part.span)


def launch(requests: Iterable[Request]) -> None:
    """Starts the reductions that have not been started, without waiting."""
    waiting = [request for request in requests if request.layout and request.part]
    for ops, own in grouped(waiting, lambda request: request.operations).items():
        # Tensors that are alike stay together, so that programs repeat in a deep model.
        blocks = [block for alike in grouped(own, _likeness).values() for block in _blocks(alike)]
        runs: list[list[list[Request]]] = []
        for block in blocks:
            if not (ops.compiles and runs and sum(map(len, runs[-1])) + len(block) <= _MOST_COMPILED):
                runs.append([])
            runs[-1].append(block)
        for run in runs:
            _run(ops, run)


def fetch(requests: Sequence[Request]) -> None:
    """One wait for each device, and one more for each type that float32 does not hold."""
    launch(requests)
    for ops, own in grouped(requests, lambda request: request.operations).items():
        arrays = {id(array): array for request in own for array in request.arrays if array is not None}
        with attempt() as outcome:
            found = dict(zip(arrays, _transfer(ops, list(arrays.values())), strict=True))
            for request in own:
                request.arrays = [found.get(id(array)) for array in request.arrays]
        for request in own:
            request.error = request.error or outcome.error


def _likeness(request: Request) -> Hashable:
    part = request.part
    assert part is not None
    if request.masked:
        return request
    before = None if part.before is None else part.before.dtype
    return request.layout, str(part.values.dtype), str(before), part.scale, request.grid is None


def _blocks(alike: list[Request]) -> list[list[Request]]:
    assert alike[0].layout is not None
    rows = min(max(reduction.CHUNK // alike[0].layout.size, 1), _MOST_COMPILED)
    return [alike[i : i + rows] for i in range(0, len(alike), rows)]


def _run(ops: Operations, blocks: Sequence[Sequence[Request]]) -> None:
    with attempt() as outcome:
        layouts = tuple(block[0].layout for block in blocks)
        tables = ops.run(reduction.reduce, layouts, [_inputs(block) for block in blocks])
        for block, table in zip(blocks, tables, strict=True):
            for row, request in enumerate(block):
                request.arrays, request.row = [table], row
    for block in blocks:
        for request in block:
            request.part, request.error = None, outcome.error


def _inputs(block: Sequence[Request]) -> Inputs:
    own = [request.part for request in block if request.part]
    edges = [reduction.padded_edges(r.grid, r.layout.dtype) for r in block if r.grid and r.layout]
    return Inputs(
        [part.values for part in own],
        None if own[0].before is None else [part.before for part in own],
        own[0].scale,
        own[0].mask,
        block[0].operations.put(np.stack(edges)) if edges else None,
    )


def _transfer(ops: Operations, arrays: Sequence[Any]) -> list[NDArray[Any]]:
    def route(i: int) -> Hashable:
        dtype = ops.working_dtype(arrays[i])
        if dtype is None and math.prod(arrays[i].shape) > SMALL:
            return i  # Joining it to others would copy it.
        return "float32" if dtype == np.float32 else str(arrays[i].dtype)

    found: dict[int, NDArray[Any]] = {}
    for key, members in grouped(range(len(arrays)), route).items():
        by_type = list(grouped(members, lambda i: str(arrays[i].dtype)).values())
        members = [i for same in by_type for i in same]
        packed = arrays[members[0]]
        if not isinstance(key, int):
            packed = ops.run(_packed, key == "float32", [[arrays[i] for i in same] for same in by_type])
        ends = np.cumsum([math.prod(arrays[i].shape) for i in members])
        flats = np.split(ops.to_numpy(packed).reshape(-1), ends[:-1])
        found.update({i: flat.reshape(arrays[i].shape) for i, flat in zip(members, flats, strict=True)})
    return [found[i] for i in range(len(arrays))]


def _packed(ops: Operations, widen: bool, by_type: Sequence[Sequence[Any]]) -> Any:
    flats = [in_a_row(ops, None, same) for same in by_type]
    return reduction.joined(ops, [ops.cast(flat, np.dtype(np.float32)) if widen else flat for flat in flats])


def in_a_row(ops: Operations, _: None, arrays: Sequence[Any]) -> Any:
    return reduction.joined(ops, [ops.xp.reshape(array, (-1,)) for array in arrays])

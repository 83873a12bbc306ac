"""Histograms of tensors whose shards lie with several workers. Only summaries travel."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram
from tb_layerview._core.tally import Moments, Tally
from tb_layerview._measuring import batch, device, drift, parts
from tb_layerview._measuring.device import Request
from tb_layerview._measuring.parts import Part, Reading

_BATCH = 128
"""Tensors to a message, which keeps it under the 8 MB that PyTorch's store accepts."""


class Workers(Protocol):
    """The workers of one job. After a failure they are no longer together, and get no messages."""

    rank: int
    size: int

    @property
    def together(self) -> bool: ...

    def gather(self, topic: str, message: bytes) -> list[bytes] | None: ...

    def broadcast(self, topic: str, message: bytes) -> bytes | None: ...


class Spread(NamedTuple):
    """A tensor of all the workers."""

    shape: tuple[int, ...]
    own_parts: Callable[[], list[Part]]
    """Called while merging, where a fault cannot make this worker's paths differ from the others'."""


def histograms(
    group: Workers, values: Mapping[str, Spread], kind: str, origins: drift.Origins | None, guard: Guard
) -> dict[str, Histogram]:
    """Every worker calls this with the same paths. The chief gets the histograms, the others none."""
    paths, found = list(values), {}
    for i in range(0, len(paths) * group.together, _BATCH):
        some = {path: values[path] for path in paths[i : i + _BATCH]}
        found.update(_merged(group, some, kind, origins, guard))
    return found


def norms(group: Workers, own: Sequence[float]) -> list[float] | None:
    """For the chief, the L2 norms over all workers' shards."""
    gathered = group.gather("norms", _pack(list(own)))
    if gathered is None:
        return None
    return [math.hypot(*parts) for parts in zip(*map(_unpack, gathered), strict=True)]


def _merged(
    group: Workers, values: Mapping[str, Spread], kind: str, origins: drift.Origins | None, guard: Guard
) -> dict[str, Histogram]:
    # A fault must not make a worker skip a message that the others wait for.
    failure = f"Cannot read the {kind}"
    own: dict[str, list[Part]] = {}
    sources: dict[str, list[Request | Reading]] = {}
    for path, value in values.items():
        with guard(failure, path):
            own[path] = value.own_parts()
            sources[path] = [batch.start(part) for part in own[path]]
    readings, offers, step = _read(sources, guard, failure), {}, max(group.size // 2, 1)
    for path, read in readings.items():
        with guard(failure, path):
            sketches = [reading.summary.tally.sketch for reading in read if reading.summary]
            sample = np.concatenate([histogram.planning_sample(batch.pieces_of(read)), *sketches])
            # A sketch is sorted, so workers that all began at its start would all miss its end.
            offers[path] = (sum(part.size for part in own[path]), sample[group.rank % step :: step].tolist())

    plans = {}
    offered = list(map(_unpack, group.gather(f"{kind}.samples", _pack(offers)) or ()))
    for path in offers if offered else ():
        sizes, samples = zip(*(each.get(path, (0, [])) for each in offered), strict=True)
        plans[path] = (Grid.spanning(*histogram.plan([np.array(s, np.float64) for s in samples])), sizes)
    planned = group.broadcast(f"{kind}.grids", _pack(plans))

    grids, sources = {}, {}
    for path, (grid, sizes) in _unpack(planned).items() if planned else ():
        with guard(failure, path):
            # Drift has the sample that one process would take of all the shards in a row.
            placed = parts.spanned(own[path], sum(sizes[: group.rank]), sum(sizes)) if origins else own[path]
            grids[path] = Grid(*grid)
            sources[path] = [_again(*each, grids[path]) for each in zip(placed, readings[path], strict=True)]
    summaries = {}
    for path, read in _read(sources, guard, failure).items():
        with guard(failure, path):
            counted = [reading.summary.tally for reading in read if reading.summary]
            if (pieces := batch.pieces_of(read)) or not counted:
                counted.append(histogram.tally_pieces(pieces, grids[path]))
            moved = [x for each in read if each.drift_sample is not None for x in each.drift_sample.tolist()]
            summaries[path] = (_plain(tally.merge(counted)), moved)

    found = {}
    summarized = list(map(_unpack, group.gather(f"{kind}.tallies", _pack(summaries)) or ()))
    for path in plans if summarized else ():
        with guard(failure, path):
            tallies, samples = zip(*(each[path] for each in summarized if path in each), strict=True)
            total, size = tally.merge([_tally(*each) for each in tallies]), math.prod(values[path].shape)
            if total.size != size:
                raise ValueError(f"the workers' shards hold {total.size:,} of its {size:,} elements")
            sample = np.concatenate(samples, dtype=np.float64)
            extra = {"drift": origins.distance(path, sample, size)} if origins else {}
            found[path] = histogram.finish(total, plans[path][0], **extra)
    return found


def _read(
    sources: Mapping[str, Sequence[Request | Reading]], guard: Guard, failure: str
) -> dict[str, list[Reading]]:
    device.fetch([request for own in sources.values() for request in batch.requests_of(own)])
    readings = {}
    for path, own in sources.items():
        with guard(failure, path):
            readings[path] = batch.readings_of(own)
    return readings


def _again(part: Part, first: Reading, grid: Grid) -> Request | Reading:
    if first.summary:
        return Request(part, grid)
    return Reading(first.pieces, drift_sample=drift.sample(first.pieces, part.span) if part.span else None)


def _plain(whole: Tally) -> list[Any]:
    short = tally.thinned(whole)
    arrays = (short.below, short.magnitudes, short.sketch)
    return [short.size, short.moments, short.estimated, *(array.tolist() for array in arrays)]


def _tally(size: int, moments: list[Any], estimated: bool, below: Any, magnitudes: Any, sketch: Any) -> Tally:
    counts = np.array(below, np.int64), np.array(magnitudes, np.int64)
    return Tally(size, Moments(*moments), *counts, np.array(sketch, np.float64), estimated)


def _pack(message: Any) -> bytes:
    return zlib.compress(json.dumps(message, separators=(",", ":")).encode(), 1)


def _unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))

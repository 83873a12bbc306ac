"""Histograms of tensors whose shards lie with several workers. Only summaries travel."""

from __future__ import annotations

import bisect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram
from tb_layerview._core.tally import Moments, Tally
from tb_layerview._measuring import batch, device, drift, parts, summaries
from tb_layerview._measuring.device import Request
from tb_layerview._measuring.parts import Part, Reading

_BATCH = 128
"""Tensors to a message, which keeps it under the 8 MB that PyTorch's store accepts."""
_ELEMENTS = 2**20
"""Likewise, where the values themselves are sent."""
_OF_UNITS = ("units", "dead", "saturated")
_T = TypeVar("_T")


class Workers(Protocol):
    """The workers of one job. After a failure they are no longer together, and get no messages."""

    rank: int
    size: int

    @property
    def together(self) -> bool: ...

    def merge(self, topic: str, own: _T, combine: Callable[[list[_T]], _T]) -> _T | None: ...

    def broadcast(self, topic: str, own: _T) -> _T | None: ...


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
    """For the chief, the L2 norms over all workers' shards. Another stage of a pipeline has others."""
    size, combine = str(len(own)), by_key(lambda each: list(map(math.hypot, *each)))
    merged = group.merge("norms", {size: list(own)}, combine)
    return merged[size] if merged else None


def summed(group: Workers, own: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """For the chief, the sum of the workers' vectors."""

    def add(messages: list[bytes]) -> bytes:
        return bytes(np.sum([np.frombuffer(each, np.float32) for each in messages], 0).tobytes())

    sums = [group.merge("sums", own[i : i + _ELEMENTS].tobytes(), add) for i in range(0, len(own), _ELEMENTS)]
    return None if None in sums else np.frombuffer(bytearray(b"".join(filter(None, sums))), np.float32)


def joined(group: Workers, own: Mapping[str, Histogram]) -> dict[str, Histogram]:
    """For the chief, the histograms of outputs that several workers compute, each a part or each the whole.

    Nothing tells of a plain tensor which it is, but copies have the same moments.
    """

    def distinct(lists: list[list[Any]]) -> list[Any]:
        return list({json.dumps(x[1][:2]): x for each in lists for x in each}.values())

    found, message = {}, {path: [_plain_histogram(each)] for path, each in own.items()}
    for path, each in (group.merge("outputs", message, by_key(distinct)) or {}).items():
        if len(each) == 1 and path in own:
            found[path] = own[path]
        elif path in own:
            grid, total = summaries.merged([summaries.Summary(Grid(*x[0]), _tally(*x[1])) for x in each])
            units = np.sum([x[2] for x in each], 0).tolist()
            found[path] = histogram.finish(total, grid, **dict(zip(_OF_UNITS, units, strict=True)))
    return found


def by_key(combine: Callable[[list[Any]], Any]) -> Callable[[list[dict[str, Any]]], dict[str, Any]]:
    """Combines dictionaries, by combining what they have under each key."""

    def combined(messages: list[dict[str, Any]]) -> dict[str, Any]:
        keys = dict.fromkeys(key for each in messages for key in each)
        return {key: combine([each[key] for each in messages if key in each]) for key in keys}

    return combined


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
            size = sum(part.size for part in own[path])
            offers[path] = [
                [group.rank] * bool(size),
                [size] * bool(size),
                sample[group.rank % step :: step].tolist(),
            ]

    plans = {}
    offered = group.merge(f"{kind}.samples", offers, by_key(_in_a_row)) or {}
    for path in filter(offered.__contains__, offers):
        ranks, sizes, values_offered = offered[path]
        plans[path] = Grid.spanning(*histogram.plan([np.array(values_offered, np.float64)])), ranks, sizes
    planned = group.broadcast(f"{kind}.grids", plans) or {}

    grids, sources = {}, {}
    for path in filter(readings.__contains__, planned):
        with guard(failure, path):
            grid, ranks, sizes = planned[path]
            # Drift has the sample that one process would take of all the shards in a row.
            start = sum(sizes[: bisect.bisect_left(ranks, group.rank)])
            placed = parts.spanned(own[path], start, sum(sizes)) if origins else own[path]
            grids[path] = Grid(*grid)
            sources[path] = [_again(*each, grids[path]) for each in zip(placed, readings[path], strict=True)]
    tallies = {}
    for path, read in _read(sources, guard, failure).items():
        with guard(failure, path):
            counted = [reading.summary.tally for reading in read if reading.summary]
            if (pieces := batch.pieces_of(read)) or not counted:
                counted.append(histogram.tally_pieces(pieces, grids[path]))
            moved = [x for each in read if each.drift_sample is not None for x in each.drift_sample.tolist()]
            if (whole := tally.merge(counted)).size or not group.rank:
                tallies[path] = _plain(whole), moved

    found = {}
    for path, (plain, moved) in (group.merge(f"{kind}.tallies", tallies, by_key(_added)) or {}).items():
        with guard(failure, path):
            total, size = _tally(*plain), math.prod(values[path].shape)
            if total.size != size:
                raise ValueError(f"the workers' shards hold {total.size:,} of its {size:,} elements")
            sample = np.array(moved, np.float64)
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


def _in_a_row(messages: list[list[list[Any]]]) -> list[list[Any]]:
    return [[x for each in column for x in each] for column in zip(*messages, strict=True)]


def _added(messages: list[Any]) -> tuple[list[Any], list[float]]:
    tallies, samples = zip(*messages, strict=True)
    return _plain(tally.merge([_tally(*each) for each in tallies])), [x for each in samples for x in each]


def _plain_histogram(found: Histogram) -> list[Any]:
    s = found.statistics
    n = s.size - s.nonfinite
    sketch = (
        histogram.interpolate(found.knots, np.linspace(0, 1, 2 * len(found.knots) + 1)[1::2])
        if n
        else np.empty(0)
    )
    whole = Tally(s.size, Moments(n, *s[3:7]), found.below, found.magnitudes, sketch, found.estimated)
    return [found.grid, _plain(whole), [getattr(s, name) for name in _OF_UNITS]]


def _plain(whole: Tally) -> list[Any]:
    short = tally.thinned(whole)
    arrays = (short.below, short.magnitudes, short.sketch)
    return [short.size, short.moments, short.estimated, *(array.tolist() for array in arrays)]


def _tally(size: int, moments: list[Any], estimated: bool, below: Any, magnitudes: Any, sketch: Any) -> Tally:
    counts = np.array(below, np.int64), np.array(magnitudes, np.int64)
    return Tally(size, Moments(*moments), *counts, np.array(sketch, np.float64), estimated)

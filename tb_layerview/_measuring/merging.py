"""Histograms of tensors whose shards lie with several workers. Only summaries travel."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tb_layerview._core import histogram, tally
from tb_layerview._core.grid import Grid
from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram
from tb_layerview._core.pieces import Piece, Zeros
from tb_layerview._core.tally import Moments, Tally
from tb_layerview._measuring import drift
from tb_layerview._measuring.dispatch import pieces_of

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


def histograms(
    group: Workers, values: Mapping[str, Any], kind: str, origins: drift.Origins | None, guard: Guard
) -> dict[str, Histogram]:
    """Every worker calls this with the same paths. The chief gets the histograms, the others none."""
    paths, found = list(values), {}
    for i in range(0, len(paths) * group.together, _BATCH):
        found.update(
            _merged(group, {path: values[path] for path in paths[i : i + _BATCH]}, kind, origins, guard)
        )
    return found


def norms(group: Workers, own: Sequence[float]) -> list[float] | None:
    """For the chief, the L2 norms over all workers' shards."""
    gathered = group.gather("norms", _pack(list(own)))
    if gathered is None:
        return None
    return [math.hypot(*parts) for parts in zip(*map(_unpack, gathered), strict=True)]


def _merged(
    group: Workers, values: Mapping[str, Any], kind: str, origins: drift.Origins | None, guard: Guard
) -> dict[str, Histogram]:
    # A fault must not make a worker skip a message that the others wait for.
    failure = f"Cannot read the {kind}"
    pieces: dict[str, list[Piece]] = {}
    offers = {}
    for path, value in values.items():
        with guard(failure, path):
            own = pieces_of(value)
            sample = histogram.planning_sample(own)[:: max(group.size // 2, 1)]
            pieces[path], offers[path] = own, (sum(piece.size for piece in own), sample.tolist())

    plans = {}
    offered = list(map(_unpack, group.gather(f"{kind}.samples", _pack(offers)) or ()))
    for path in pieces if offered else ():
        sizes, samples = zip(*(each.get(path, (0, [])) for each in offered), strict=True)
        plans[path] = (Grid.spanning(*histogram.plan([np.array(s, np.float64) for s in samples])), sizes)
    planned = group.broadcast(f"{kind}.grids", _pack(plans))

    summaries = {}
    for path, (grid, sizes) in _unpack(planned).items() if planned else ():
        with guard(failure, path):
            moved = _drift_sample(pieces[path], sizes, group.rank) if origins else []
            summaries[path] = (_plain(histogram.tally_pieces(pieces[path], Grid(*grid))), moved)

    found = {}
    summarized = list(map(_unpack, group.gather(f"{kind}.tallies", _pack(summaries)) or ()))
    for path in plans if summarized else ():
        with guard(failure, path):
            tallies, parts = zip(*(each[path] for each in summarized if path in each), strict=True)
            total, size = tally.merge([_tally(*each) for each in tallies]), math.prod(values[path].shape)
            if total.size != size:
                raise ValueError(f"the workers' shards hold {total.size:,} of its {size:,} elements")
            found[path] = histogram.finish(total, plans[path][0])
            if origins:
                distance = origins.distance(path, np.concatenate(parts, dtype=np.float64), size)
                found[path] = histogram.with_statistics(found[path], drift=distance)
    return found


def _drift_sample(pieces: Sequence[Piece], sizes: Sequence[int], rank: int) -> list[float]:
    """This worker's part of the sample that one process would take of all the shards in a row."""
    before = Zeros(sum(sizes[:rank]))
    sample = drift.sample([before, *pieces, Zeros(sum(sizes[rank + 1 :]))])
    first, last = drift.positions(sum(sizes)).searchsorted([before.size, before.size + sizes[rank]])
    own: list[float] = sample[first:last].tolist()
    return own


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

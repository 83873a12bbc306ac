"""The overview: one statistic for every layer within a scope, over steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import paths
from tb_layerview._core.kinds import WEIGHTS
from tb_layerview._runs import derived
from tb_layerview._runs.cache import Cache
from tb_layerview._runs.log import RunLog
from tb_layerview._server import buckets
from tb_layerview._server.frames import Frame
from tb_layerview._server.outline import revision
from tb_layerview._server.query import Query

CACHE_BYTES = 64 * 2**20
MAX_CELLS = 200_000
"""In one reply, at four bytes each."""

_STATISTICS = {**{name: (name, None) for name in derived.KIND_OF}, "weight_zeros": ("zeros", WEIGHTS)}


@dataclass(frozen=True, eq=False)
class _Cells:
    paths: list[str]
    steps: NDArray[np.int64]
    values: NDArray[np.float32]
    """[step, path]; NaN where there is no value, and infinity where a tensor is not finite."""


_cache: Cache[_Cells] = Cache(CACHE_BYTES)


def overview(query: Query) -> Frame:
    """Folded nodes are included, so folding needs no request. `shared` names a run to share steps with."""
    statistic, split = query.choice("statistic", list(_STATISTICS)), query.text("split", "train")
    cells = _cells(query.log, statistic, query.text("scope", ""), split)
    steps, values, rows = cells.steps, cells.values, len(cells.paths)
    if shared := query.text("shared", ""):
        other = query.log_named(shared)
        kept = np.isin(steps, _cells(other, statistic, "", split).steps)
        # Both runs must come to the same buckets.
        steps, values, rows = steps[kept], values[kept], max(len(query.log.nodes), len(other.nodes))
    cut = buckets.split(steps, query.window, min(max(MAX_CELLS // max(rows, 1) - 4, 4), 512))
    steps, values = steps[cut.span], values[cut.span]
    merged = len(cut.starts) < len(steps)
    if merged:
        # The largest stands for a bucket, so that no spike is lost; but a ratio is of two values at one step.
        largest = np.fmax.reduceat(values, cut.starts)
        values = np.where(np.isinf(largest), largest, values[cut.lasts]) if shared else largest
    return Frame({"paths": cells.paths, "merged": merged}, {"steps": steps[cut.lasts], "values": values})


def _cells(log: RunLog, statistic: str, scope: str, split: str) -> _Cells:
    key = (revision(log), statistic, scope, split)
    if cells := _cache.get(key):
        return cells
    opened = {scope} | {paths.parent(node.path) for node in log.nodes if node.role == "layer"}
    scopes = [
        node.path
        for node in log.nodes
        if paths.is_within(node.path, scope) and (node.role == "layer" or paths.parent(node.path) in opened)
    ]
    name, kind = _STATISTICS[statistic]
    matrix = derived.matrix(log, name, scopes, split, kind)
    limit = np.finfo(np.float32).max
    # An update to weights that are all zero has no ratio, and is no NaN in the model.
    values = np.where(np.isinf(matrix.values), np.nan, np.minimum(matrix.values, limit)).astype(np.float32)
    if statistic != "nonfinite":
        values[matrix.nonfinite] = np.inf
    kept = np.flatnonzero(matrix.present.any(axis=1))
    cells = _Cells([scopes[i] for i in kept], matrix.steps, np.ascontiguousarray(values[kept].T))
    _cache.put(key, cells, 1000 + 100 * len(kept) + cells.steps.nbytes + cells.values.nbytes)
    return cells

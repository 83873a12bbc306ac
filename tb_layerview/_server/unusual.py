"""How far each layer is from its peers: the same role in the other blocks of its stack.

Pretrained blocks differ a lot by nature, so a layer that parts from its peers during the run counts for more
than one that always stood apart. Only such a change, where it is large, is said to stand out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import paths
from tb_layerview._core.grouping import grouped
from tb_layerview._runs.log import RunLog
from tb_layerview._server.cells import PEAK, TRUE_INFINITY, Cells, cells_of
from tb_layerview._server.frames import Frame
from tb_layerview._server.outline import has_peaks, structure
from tb_layerview._server.verdicts import Verdicts

_LEAST_PEERS = 3
_MOST_COLUMNS = 2048
_SUDDEN: dict[str, float] = {PEAK: np.log(5), "weight_rms": np.log(3)}
_SUDDEN_OTHERWISE: float = np.log(10)
"""A change by such a factor stands out where it comes at once and lasts."""
_LARGE: float = np.log(30)
"""One by this factor does however it comes, and a gradient or update so far from all its peers throughout."""
_NOISE = 6
"""And it must be this many times the usual movement of its role."""


@dataclass(frozen=True)
class Oddity:
    path: str
    statistic: str
    factor: float
    """Against its peers; for a change, over what that was before."""
    score: float
    stands_out: bool = False
    step: int | None = None
    """Where a change was first seen."""
    before: int | None = None
    """The last step at which it was seen not to have happened."""
    lasting: bool = True
    sudden: bool = False


def oddities(log: RunLog) -> list[Oddity]:
    """The oddest thing about each layer that has peers, oddest first."""
    # From cause to effect: a changed weight changes gradients all over its block.
    statistics = ("weight_rms", "update_ratio", PEAK if has_peaks(log) else "gradient_rms", "activation_std")
    families, found = list(_peers(log)), []
    for statistic in statistics:
        cells = cells_of(log, statistic)
        index = {path: i for i, path in enumerate(cells.paths)}
        for family, in_blocks in families:
            columns = [index[path] for path in family if path in index]
            if len(columns) >= _LEAST_PEERS:
                each = _compare(cells, columns, statistic)
                found += each if in_blocks else [replace(oddity, stands_out=False) for oddity in each]
    found.sort(key=lambda o: (not o.stands_out, o.stands_out and statistics.index(o.statistic), -o.score))
    if found and found[0].stands_out:
        found[0] = _sharpened(found[0], [each for each in found if each.statistic == PEAK], log)
    best: dict[str, Oddity] = {}
    for oddity in found:
        best.setdefault(oddity.path, oddity)
    return list(best.values())


verdicts = Verdicts(oddities, lambda found, as_of: Frame({"as_of": as_of}, {"layers": list(found)}))


def _peers(log: RunLog) -> Iterator[tuple[list[str], bool]]:
    """Sets of layers to compare, and whether they are a role. Outside blocks, layers of one type are."""
    taken = {paths.parent(node.path) for node in log.nodes if node.role == "layer"}
    for stack in structure(log.inventory).stacks:
        for role in stack.roles:
            if role.innermost:
                layers = [path for path in role.layers if path]
                taken.update(layers)
                yield layers, True
    others = (node for node in log.nodes if node.role == "layer" and node.path not in taken)
    for alike in grouped(others, lambda node: node.type).values():
        yield [node.path for node in alike], False


def _compare(cells: Cells, columns: Sequence[int], statistic: str) -> list[Oddity]:
    starts = np.arange(0, len(cells.steps), -(-len(cells.steps) // _MOST_COLUMNS))
    values = np.fmax.reduceat(cells.values[:, columns], starts).astype(np.float64)
    usable = (values > 0) & (values < TRUE_INFINITY)
    rows = usable.sum(axis=1) >= _LEAST_PEERS
    if not rows.any():
        return []
    # A column of peaks covers the steps up to the next one.
    ends = np.append(cells.steps[1:] - 1, cells.steps[-1]) if statistic == PEAK else cells.steps
    steps = ends[np.append(starts[1:], len(ends)) - 1][rows]
    present = np.flatnonzero(usable[rows].any(axis=0))
    logs = np.log(np.where(usable, values, np.nan))[rows][:, present]
    apart = logs - np.nanmedian(logs, axis=1, keepdims=True)
    levels = np.nanmedian(apart, axis=0)
    noise = float(np.nanmedian(np.abs(apart - levels)))
    spread = max(float(np.median(np.abs(levels))), np.log(1.5))
    learning = statistic not in ("weight_rms", "activation_std")
    found = []
    for i, column in enumerate(present.tolist()):
        path, seen = cells.paths[columns[column]], np.isfinite(apart[:, i])
        alone = bool(learning and np.abs(np.delete(levels, i) - levels[i]).min() > _LARGE)
        level = Oddity(path, statistic, np.exp(levels[i]), abs(levels[i]) / spread, alone)
        change = _change(apart[seen, i], steps[seen], noise, level)
        changed = change and (
            change.stands_out or (not alone and (change.sudden or change.score > level.score))
        )
        found.append(change if change and changed else level)
    return found


def _change(apart: NDArray[np.float64], steps: NDArray[np.int64], noise: float, of: Oddity) -> Oddity | None:
    """The step that best parts a layer's history in two, or else its one highest point."""
    count, every_step = len(apart), of.statistic == PEAK
    if count < (2 if of.statistic == "weight_rms" else 4):
        return None
    sizes, sums = np.arange(1, count), np.cumsum(apart - apart.mean())[:-1]
    cut = int(np.argmax(np.abs(sums) / np.sqrt(sizes * (count - sizes)))) + 1
    before, after = np.median(apart[:cut]), np.median(apart[cut:])
    near = 5 if every_step else 1
    leap = np.median(apart[cut : cut + near]) - np.median(apart[max(cut - near, 0) : cut])
    shift, highest = float(after - before), int(apart.argmax())
    height = float(apart[highest] - np.median(apart))
    sudden = bool(abs(shift) > np.log(2) and leap / shift > 0.7)
    least = _SUDDEN.get(of.statistic, _SUDDEN_OTHERWISE) if sudden else _LARGE
    # A layer that comes into line with its peers has only left its initial values behind.
    lasting = count - cut >= near and (abs(after) > abs(before) or cut > max(count // 5, 4))
    if every_step and highest and (not lasting or (abs(shift) < least and height > _LARGE)):
        cut, shift, least, lasting, sudden = highest, height, _LARGE, False, False
    elif not lasting:
        return None
    return replace(
        of,
        factor=np.exp(shift),
        score=abs(shift) / max(noise, np.log(1.2)) * (1 if lasting else 0.3),
        stands_out=bool(abs(shift) > max(least, _NOISE * noise)),
        step=int(steps[cut]),
        before=int(steps[cut - 1]),
        lasting=bool(lasting),
        sudden=sudden,
    )


def _sharpened(oddity: Oddity, every_step: Sequence[Oddity], log: RunLog) -> Oddity:
    """With its step told as closely as the gradient norms of every step allow."""
    before, step = oddity.before, oddity.step
    if step is None or before is None:
        return oddity
    if not oddity.lasting:
        peaks = log.gradient_peaks(oddity.path)
        within = np.where((peaks.steps > before) & (peaks.steps <= step), np.nan_to_num(peaks.values), 0)
        at = int(peaks.steps[within.argmax()]) if within.any() else step
        return replace(oddity, step=at, before=at - 1)
    sudden = [each for each in every_step if each.sudden and before < (each.step or 0) <= step]
    witness = max(sudden, key=lambda each: len(paths.common([each.path, oddity.path])), default=oddity)
    return replace(oddity, step=witness.step, before=witness.before)

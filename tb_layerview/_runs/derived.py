"""Figures for a layer, or the whole model, worked out from the statistics of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import paths
from tb_layerview._core.kinds import ACTIVATIONS, DATA, GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._core.series import Series, SeriesKey
from tb_layerview._runs.inventory import Inventory
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.snapshots import EVERY_STEP, Window

PUBLIC = ("update_ratio", "gradient_norm", "drift", "dead", "saturated")

KIND_OF = {
    "gradient_norm": GRADIENTS,
    "gradient_rms": GRADIENTS,
    "update_ratio": UPDATES,
    "weight_rms": WEIGHTS,
    "drift": WEIGHTS,
    "relative_drift": WEIGHTS,
    "activation_std": ACTIVATIONS,
    "dead": ACTIVATIONS,
    "saturated": ACTIVATIONS,
    "zeros": ACTIVATIONS,
    "nonfinite": None,
}
"""Every statistic, and the kind that it rests on; None is all kinds."""

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Matrix:
    """One statistic for some scopes (rows) over steps (columns)."""

    steps: NDArray[np.int64]
    wall_times: Floats
    values: Floats
    """NaN where not `present`. Norms are NaN, too, where a tensor is not finite."""
    present: NDArray[np.bool_]
    nonfinite: NDArray[np.bool_]
    """Whether any of the cell's tensors holds NaN or Inf."""

    def series(self, row: int) -> Series:
        kept = self.present[row]
        return Series(self.steps[kept], self.values[row, kept], self.wall_times[kept])


def matrix(
    log: RunLog,
    name: str,
    scopes: Sequence[str],
    split: str = "train",
    kind: str | None = None,
    group_of: Mapping[str, str] | None = None,
    window: Window = EVERY_STEP,
) -> Matrix:
    """Each scope is a path and pools all below it; "" is the model. `kind` is for "zeros".

    `group_of` names, for some layers, a further scope that they count towards.
    """
    groups = tuple((group_of or {}).items())
    members = _members(log.inventory, name, tuple(scopes), split, kind or KIND_OF[name], groups)
    cells = _Cells(log, members, len(scopes), window)
    with np.errstate(all="ignore"):
        values, present = _figure(cells, name)
        nonfinite = cells.total(np.nan_to_num(cells["nonfinite"])) > 0
    if name not in ("nonfinite", "zeros", "dead", "saturated"):
        values[nonfinite] = np.nan
    values[~present] = np.nan
    return Matrix(cells.steps, cells.wall_times, values, present, nonfinite)


class _Members(NamedTuple):
    """Pairs of a scope and a series that counts towards it."""

    scopes: NDArray[np.intp]
    series: NDArray[np.intp]
    """Places among `keys`."""
    keys: list[SeriesKey]


@functools.lru_cache(maxsize=32)
def _members(
    run: Inventory,
    name: str,
    scopes: tuple[str, ...],
    split: str,
    kind: str | None,
    groups: tuple[tuple[str, str], ...],
) -> _Members:
    index, group_of = {scope: i for i, scope in enumerate(scopes)}, dict(groups)
    members = []
    for key in run.series_keys:
        if key.split != split or kind not in (None, key.kind) or key.kind == DATA:
            continue
        # Moving statistics and integer codes would swamp the weights that are learned.
        side = kind == WEIGHTS and run.node_at[key.path].variety in ("state", "quantized")
        above = [key.path] if side else [*paths.lineage(key.path), ""]
        above += [group_of[path] for path in above if path in group_of]
        members += [(index[path], key) for path in above if path in index]
    if name == "activation_std":
        # A block's own output says more than a pool of everything inside it.
        own = {i for i, key in members if key.path == scopes[i]}
        members = [(i, key) for i, key in members if i not in own or key.path == scopes[i]]
    places = {key: place for place, key in enumerate(dict.fromkeys(key for _, key in members))}
    pairs = np.array([(scope, places[key]) for scope, key in members], np.intp).reshape(-1, 2)
    return _Members(pairs[:, 0], pairs[:, 1], list(places))


class _Cells:
    """The table rows behind a matrix, and sums over the rows of each cell."""

    def __init__(self, log: RunLog, members: _Members, scopes: int, window: Window) -> None:
        self._log, self._keys, self._window = log, members.keys, window
        self._table = table = log.gather(self._keys, window)
        self.steps = log.snapshot_steps[
            np.flatnonzero(np.bincount(log.snapshot_steps.searchsorted(table.steps)))
        ]
        columns = self.steps.searchsorted(table.steps)
        self.wall_times = np.empty(len(self.steps))
        self.wall_times[columns] = table.wall_times
        bounds = table.series.searchsorted(np.arange(len(members.keys) + 1))
        lengths = np.diff(bounds)[members.series]
        self._rows: NDArray[np.intp] = np.arange(lengths.sum()) + (
            bounds[members.series] - lengths.cumsum() + lengths
        ).repeat(lengths)
        owners = members.scopes.repeat(lengths)
        self.cells = owners * len(self.steps) + columns[self._rows]
        self.shape = (scopes, len(self.steps))

    def __getitem__(self, column: str) -> Floats:
        return self._table[column].take(self._rows)

    def total(self, values: NDArray[np.generic]) -> Floats:
        sums = np.bincount(self.cells, values.astype(np.float64), self.shape[0] * self.shape[1])
        return sums.astype(np.float64).reshape(self.shape)

    def norm(self, values: Floats, known: NDArray[np.bool_]) -> Floats:
        return np.sqrt(self.total(np.where(known, values, 0) ** 2))

    def weights_l2(self) -> Floats:
        """For each row, the norm of the same path's weights at the same step, or NaN."""
        weights = self._log.gather([key._replace(kind=WEIGHTS) for key in self._keys], self._window)
        steps = self._log.snapshot_steps
        wanted, known = (t.series * len(steps) + steps.searchsorted(t.steps) for t in (self._table, weights))
        at = known.searchsorted(wanted)
        found = np.where(np.append(known, -1)[at] == wanted, np.append(weights["l2"], np.nan)[at], np.nan)
        return found.take(self._rows)


def _figure(cells: _Cells, name: str) -> tuple[Floats, NDArray[np.bool_]]:
    broken = cells["nonfinite"] > 0
    if name in ("dead", "saturated", "zeros", "nonfinite"):
        counts = cells[name]
        known = ~np.isnan(counts)
        values = cells.total(np.where(known, counts, 0))
        if name != "nonfinite":
            values /= cells.total(np.where(known, cells["size" if name == "zeros" else "units"], 0))
        return values, cells.total(known) > 0

    own = cells["drift" if "drift" in name else "l2"]
    if name == "activation_std":
        own = cells["std"] * np.sqrt(cells["finite"])
    against = None
    if name == "update_ratio":
        against = cells.weights_l2()
    elif name == "relative_drift":
        against = cells["l2"]
    elif name not in ("gradient_norm", "drift"):
        against = np.sqrt(cells["finite"])
    known = ~np.isnan(own if against is None else own + against)
    values = cells.norm(own, known)
    if against is not None:
        values = np.where(values == 0, 0.0, values / cells.norm(against, known))
    return values, cells.total(known | broken) > 0

"""Tables: the statistics of many tensors over many steps, a row for each tensor and step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.histogram import Statistics

COLUMNS = Statistics._fields


@dataclass(frozen=True, eq=False)
class Table:
    series: NDArray[np.int64]
    """Which tensor each row is of, as an index that the table's owner explains."""
    steps: NDArray[np.int64]
    wall_times: NDArray[np.float64]
    origins: NDArray[np.int64]
    """Where the owner finds each row's distribution."""
    columns: Mapping[str, NDArray[np.float64]]
    """By the names of `Statistics`. A column that no row has is left out."""
    _derived: dict[str, NDArray[np.float64]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        """A column of `Statistics`, or "finite" (a count), "rms" or "l2"; NaN where absent."""
        if name in self.columns:
            return self.columns[name]
        if name not in self._derived:
            self._derived[name] = self._derive(name)
        return self._derived[name]

    def _derive(self, name: str) -> NDArray[np.float64]:
        if name == "finite":
            return self["size"] - np.nan_to_num(self["nonfinite"])
        if name == "rms":
            return np.hypot(self["mean"], self["std"])
        if name == "l2":
            with np.errstate(over="ignore", invalid="ignore"):
                return np.where(self["size"] == 0, 0.0, self["rms"] * np.sqrt(self["finite"]))
        if name not in COLUMNS:
            raise KeyError(name)
        return np.full(len(self), np.nan)

    def select(self, index: NDArray[np.bool_] | NDArray[np.intp] | slice) -> Table:
        columns = {name: values[index] for name, values in self.columns.items()}
        return Table(
            self.series[index], self.steps[index], self.wall_times[index], self.origins[index], columns
        )


def concatenate(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    whole, real = np.empty(0, np.int64), np.empty(0)
    names = [name for name in COLUMNS if any(name in table.columns for table in tables)]
    return Table(
        np.concatenate([whole, *(table.series for table in tables)]),
        np.concatenate([whole, *(table.steps for table in tables)]),
        np.concatenate([real, *(table.wall_times for table in tables)]),
        np.concatenate([whole, *(table.origins for table in tables)]),
        {name: np.concatenate([table[name] for table in tables]) for name in names},
    )

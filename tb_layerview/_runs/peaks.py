"""The statistic `gradient_peak`: one scope's column of a run's peak records."""

from __future__ import annotations

import numpy as np

from tb_layerview._core import series
from tb_layerview._core.peaks import ABSENT
from tb_layerview._core.series import Series
from tb_layerview._runs.part import Part


def of_scope(part: Part, scope: str, last_step: int) -> Series:
    numbers = [number for number, path in part.peak_scopes.items() if path == scope]
    found = []
    for peaks in part.peaks if numbers else ():
        for column in np.flatnonzero(peaks.scopes == numbers[0]):
            with np.errstate(invalid="ignore"):  # A signalling NaN warns when it is cast.
                values = peaks.values[:, column].astype(np.float64)
            found.append(Series(peaks.steps + peaks.offsets[:, column], values, peaks.wall_times))
    points = series.concatenate(found)
    points = series.select(points, (points.values != ABSENT) & (points.steps <= last_step))
    # A step near a spike is stored for itself, and may be its window's peak too.
    return series.select(points, np.diff(points.steps, append=-1) != 0)

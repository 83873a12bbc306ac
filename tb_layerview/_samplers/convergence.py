"""R-hat, ESS and E-BFMI, from arviz-stats. Importing this raises ImportError without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import NDArray

from tb_layerview._core.draws import Bfmi, Convergence
from tb_layerview._samplers import screening
from tb_layerview._samplers.history import History

_CANDIDATES = 2
"""Elements that ArviZ is asked about for each figure. The second covers the screening's rounding."""

# With each measure, the sign that makes higher worse.
_MEASURES: list[tuple[Callable[[NDArray[Any]], Any], int]] = [
    (array_stats.rhat, 1),
    (lambda values: array_stats.ess(values, method="bulk"), -1),
    (lambda values: array_stats.ess(values, method="tail", prob=(0.05, 0.95)), -1),
]


def of_parameter(name: str, history: History) -> Convergence:
    values = history.values if history.values.dtype.kind == "f" else history.values.astype(np.float64)
    with np.errstate(all="ignore"):
        figures, columns = zip(*_worst(values), strict=True)
    r_hat, ess_bulk, ess_tail = figures
    worst = tuple(history.elements[list(columns)].tolist())
    return Convergence(
        name, history.step, history.seen, r_hat, ess_bulk, ess_tail, worst, values.shape[2], history.thinning
    )


def _worst(values: NDArray[Any]) -> list[tuple[float, int]]:
    """For each measure its worst value, and the column that has it."""
    spoilt = np.flatnonzero(np.isnan(values).any(axis=(0, 1)))
    if len(spoilt):
        return [(np.nan, int(spoilt[0]))] * len(_MEASURES)
    count = values.shape[2]
    screened = screening.estimates(values) if count > _CANDIDATES else np.zeros((len(_MEASURES), count))
    result = []
    for (measure, sign), estimates in zip(_MEASURES, screened, strict=True):
        # NaN sorts last. It is the R-hat of an element that is constant by design.
        columns = np.argsort(-sign * estimates, kind="stable")[:_CANDIDATES]
        # ArviZ logs a warning when it is asked for the R-hat of a single chain.
        undefined = sign > 0 and len(values) < 2
        figures = np.array([np.nan if undefined else measure(values[:, :, c]) for c in columns], np.float64)
        best = np.argsort(-sign * figures, kind="stable")[0]
        result.append((float(figures[best]), int(columns[best])))
    return result


def of_energy(history: History) -> Bfmi:
    with np.errstate(all="ignore"):
        values = array_stats.bfmi(history.values[:, :, 0].astype(np.float64))
    return Bfmi(history.step, history.seen, tuple(np.ravel(values).tolist()), history.thinning)

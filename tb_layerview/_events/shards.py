"""Shard records: the bins, magnitudes and quantiles of up to 50 series of one table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.distribution import Distribution, Magnitudes, bins_on
from tb_layerview._core.grid import LOWEST_EXPONENT, MAGNITUDE_BINS, MAX_BINS, TAIL_BINS, Grid
from tb_layerview._core.histogram import KNOT_LEVELS, Histogram
from tb_layerview._events import payload
from tb_layerview._events.metadata import SHARD_SIZE

# The three knots next to each extreme may be outliers, and are stored as floats. The others lie
# within the 1-99% range and are stored as rises on a scale of _LEVELS between the innermost two.
_ANCHORS = [1, 2, 3, -4, -3, -2]
_INNER = slice(3, -3)
_RISES = len(KNOT_LEVELS) - 7
_LEVELS = 1023


def encode(table: int, series: Sequence[int], histograms: Sequence[Histogram]) -> bytes:
    grids = np.array([h.grid for h in histograms], np.int64)
    ends = [([0], h.below, [h.statistics.size - h.statistics.nonfinite]) for h in histograms]
    counts = np.diff(np.concatenate([part for end in ends for part in end]))
    counts = np.delete(counts, np.cumsum(grids[:-1, 2] + 2 * TAIL_BINS + 1) - 1)

    signed = np.stack([h.magnitudes for h in histograms])
    negative, positive = signed[:, MAGNITUDE_BINS - 1 :: -1], signed[:, MAGNITUDE_BINS + 1 :]
    occupied = (negative + positive) > 0
    lowest = occupied.argmax(axis=1)
    spans = np.where(occupied.any(axis=1), MAGNITUDE_BINS - occupied[:, ::-1].argmax(axis=1) - lowest, 0)
    position = np.arange(MAGNITUDE_BINS) - lowest[:, None]
    kept = (position >= 0) & (position < spans[:, None])

    knots = np.nan_to_num(np.stack([h.knots for h in histograms]))
    inner = knots[:, _INNER] / 2
    width = inner[:, -1:] - inner[:, :1]
    levels = np.rint((inner - inner[:, :1]) / np.where(width > 0, width, 1) * _LEVELS)
    arrays = {
        "series": np.diff(series, prepend=0),
        "estimated": np.array([h.estimated for h in histograms]),
        "first": grids[:, 0],
        "exponent": grids[:, 1],
        "bins": grids[:, 2],
        "lowest": lowest,
        "spans": spans,
        "anchors": payload.compact(knots[:, _ANCHORS], 1e-5 * width),
        "rises": np.diff(levels.astype(np.int64), axis=1),
        "counts": counts,
        "negative": negative[kept],
        "positive": positive[kept],
    }
    return payload.pack({"table": table}, arrays)


@dataclass(frozen=True, eq=False)
class Shard:
    """A checked record. Its rows stay packed until one is asked for."""

    table: int
    rows: dict[int, int]
    """The row of each series."""
    arrays: dict[str, NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return 4096 + sum(array.nbytes for array in self.arrays.values())

    def distribution(self, series: int, low: float, high: float) -> Distribution | None:
        """`low` and `high` are the series' extremes, which the table holds."""
        row, a = self.rows.get(series), self.arrays
        if row is None:
            return None
        grid = Grid(int(a["first"][row]), int(a["exponent"][row]), int(a["bins"][row]))
        counts = a["counts"][a["count_starts"][row] : a["count_starts"][row + 1]].astype(np.int64)
        span = slice(a["span_starts"][row], a["span_starts"][row + 1])
        magnitudes = Magnitudes(
            LOWEST_EXPONENT + int(a["lowest"][row]),
            a["negative"][span].astype(np.int64),
            a["positive"][span].astype(np.int64),
        )
        with np.errstate(all="ignore"):
            knots = _knots(a["anchors"][row], a["rises"][row], low, high)
            _restore_zeros(knots, int(counts.sum()), magnitudes)
            return Distribution(
                knots, bins_on(grid, counts, low, high), magnitudes, bool(a["estimated"][row])
            )


def decode(data: bytes) -> Shard:
    record = payload.unpack(data)
    with payload.decoding():
        series = np.cumsum(payload.integers(record, "series"))
        n, arrays = len(series), dict(record.arrays)
        payload.require(0 < n <= SHARD_SIZE and type(record.header["table"]) is int)
        _, _, exponent, bins, lowest, spans = (
            payload.integers(record, name, n)
            for name in ("estimated", "first", "exponent", "bins", "lowest", "spans")
        )
        payload.require(((bins > 0) & (bins <= MAX_BINS) & (np.abs(exponent) < 1100)).all())
        payload.require(((spans >= 0) & (lowest >= 0) & (lowest <= MAGNITUDE_BINS - spans)).all())
        arrays["anchors"] = payload.floats(record, "anchors", n, len(_ANCHORS))
        arrays["count_starts"] = np.concatenate([[0], np.cumsum(bins + 2 * TAIL_BINS)])
        arrays["span_starts"] = np.concatenate([[0], np.cumsum(spans)])
        shapes = {
            "rises": (n, _RISES),
            "counts": (arrays["count_starts"][-1],),
            "negative": (arrays["span_starts"][-1],),
            "positive": (arrays["span_starts"][-1],),
        }
        for name, shape in shapes.items():
            payload.require(arrays[name].shape == shape and arrays[name].dtype.kind != "f")
        return Shard(record.header["table"], dict(zip(series.tolist(), range(n), strict=True)), arrays)


def _knots(anchors: NDArray[np.float64], rises: NDArray[Any], low: float, high: float) -> NDArray[np.float64]:
    share = np.cumsum(rises[:-1]) / _LEVELS
    inner = anchors[2] * (1 - share) + anchors[3] * share
    knots = np.concatenate([[low], anchors[:3], inner, anchors[3:], [high]])
    within: NDArray[np.float64] = np.maximum(np.minimum(knots, high), low)
    return within


def _restore_zeros(knots: NDArray[np.float64], finite: int, magnitudes: Magnitudes) -> None:
    """Rounding must not move the median of a tensor that is mostly zeros off zero."""
    first, last = int(magnitudes.negative.sum()), finite - int(magnitudes.positive.sum()) - 1
    if last > first:
        ranks = KNOT_LEVELS * (finite - 1)
        start, stop = ranks.searchsorted(first), ranks.searchsorted(last, "right")
        knots[:stop] = np.minimum(knots[:stop], 0)
        knots[start:] = np.maximum(knots[start:], 0)

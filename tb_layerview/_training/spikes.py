"""Notices a jump of the loss or the gradient norm, and keeps the steps around it."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tb_layerview._core import marks
from tb_layerview._core.scalar_roles import GRADIENT_NORM, LOSS
from tb_layerview._training.step_report import GradientNorms, StepReport

STEPS_BEFORE = 32
STEPS_AFTER = 8
_BURST = 6
"""Spikes that may be written in a row. After that, one for each 5% that the run grows."""


class _Recent(NamedTuple):
    step: int
    loss: float | None
    norms: GradientNorms | None

    def by_layer(self) -> dict[str, float]:
        return dict(zip(self.norms.layers, self.norms.values.tolist(), strict=True)) if self.norms else {}


class _Level:
    """What a value usually is, and above what it has jumped."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[float] = deque(maxlen=STEPS_BEFORE)
        self.usual = math.nan

    def jumps(self, value: float | None) -> bool:
        if value is None or not math.isfinite(value):
            return False
        recent, jumped = self._recent, False
        # Most steps end at the first test, which needs no sorting.
        if len(recent) >= 8 and value > max(recent):
            ordered = sorted(recent)
            self.usual = statistics.median(ordered)
            # The third highest, so that one earlier spike does not hide the next.
            noise = ordered[-3] - self.usual
            jumped = value - self.usual > max((self._factor - 1) * abs(self.usual), 6 * noise)
        recent.append(value)
        return jumped


class Spikes:
    def __init__(self, write: Callable[[marks.Spike], None]) -> None:
        self._write = write
        self._recent: deque[_Recent] = deque(maxlen=STEPS_BEFORE + 1 + STEPS_AFTER)
        self._levels = {LOSS: _Level(2.5), GRADIENT_NORM: _Level(5.0)}
        self._open: marks.Spike | None = None
        self._allowance = float(_BURST)

    def add(self, report: StepReport, loss: float | None) -> bool:
        """Whether a spike that will be written begins at this step."""
        step, norms, began = report.step, report.unclipped_norms or report.norms, False
        self._recent.append(_Recent(step, loss, norms))
        self._allowance = min(self._allowance + 1 / max(step / 20, 100), _BURST)
        for cause, value in ((LOSS, loss), (GRADIENT_NORM, norms.total if norms else None)):
            level = self._levels[cause]
            if not level.jumps(value) or value is None:
                continue
            # A jump of the loss is what users look for, so it takes over from one of the norm.
            follows = self._open is not None and self._open.cause != LOSS and cause == LOSS
            if follows or (self._open is None and self._allowance >= 1):
                self._allowance -= not follows
                self._open = marks.Spike(
                    step, cause, value, level.usual, (), (), (), (), report.epoch, report.batch
                )
                began = True
        if self._open and step >= self._open.step + STEPS_AFTER:
            self.flush()
        return began

    def flush(self) -> None:
        spike, self._open = self._open, None
        if spike is None:
            return
        rows = [each.by_layer() for each in self._recent]
        paths = tuple(dict.fromkeys(path for row in rows for path in row))
        self._write(
            replace(
                spike,
                steps=tuple(each.step for each in self._recent),
                losses=tuple(math.nan if each.loss is None else each.loss for each in self._recent),
                paths=paths,
                norms=tuple(tuple(float(f"{row.get(path, math.nan):.6g}") for path in paths) for row in rows),
            )
        )

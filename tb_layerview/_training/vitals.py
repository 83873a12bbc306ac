"""The checks on every step: spikes, skipped updates and the first non-finite value."""

from __future__ import annotations

import logging
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks, messages
from tb_layerview._session.session import Session

STEPS_BEFORE = 32
STEPS_AFTER = 8
_BURST = 6
"""Spikes that may be written in a row. After that, one for each 5% that the run grows."""


class Beat(NamedTuple):
    """One training step. What is not known is None."""

    step: int
    loss: float | None
    paths: Sequence[str]
    """The layers that have gradients, in the order of the forward pass."""
    norms: NDArray[np.float64]
    """Their gradient norms, with loss scaling removed."""
    epoch: int | None = None
    batch: int | None = None

    @property
    def norm(self) -> float | None:
        return math.hypot(*self.norms.tolist()) if len(self.norms) else None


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


class Vitals:
    def __init__(self, session: Session, *, spikes: bool = True) -> None:
        self.non_finite: marks.NonFinite | None = None
        self.snapshot_wanted = False
        """Set by a spike, for the loop to reset when it takes the snapshot."""
        self._session = session
        self._spikes = spikes
        # Workers see different losses, and one alone cannot take a snapshot.
        self._may_snap = session.group is None
        self._recent: deque[Beat] = deque(maxlen=STEPS_BEFORE + 1 + STEPS_AFTER)
        self._levels = {"loss": _Level(2.5), "gradient_norm": _Level(5.0)}
        self._open: marks.Spike | None = None
        self._allowance = float(_BURST)
        session.before_close.append(self._write_spike)

    def observe(
        self,
        beat: Beat,
        *,
        scaled: bool = False,
        forward: str | None = None,
        checked: bool = False,
        backward: str | None = None,
    ) -> bool:
        """Returns True at the first non-finite step, where the loop should snapshot the weights.

        Args:
            beat: The step.
            scaled: Whether loss scaling skips a step whose gradients are not finite.
            forward: The first layer whose output was not finite.
            checked: Whether the layers' outputs were looked at.
            backward: The first layer whose gradient was not finite, if clipping may have spread it.
        """
        norm = beat.norm
        bad_loss = beat.loss is not None and not math.isfinite(beat.loss)
        bad_norm = norm is not None and not math.isfinite(norm)
        if scaled and bad_norm:
            self._session.writer.mark(marks.Skipped(beat.step))
        if self._spikes:
            self._watch(beat, norm)
        if self.non_finite or not (bad_loss or (bad_norm and (not scaled or forward is not None))):
            return False
        self.non_finite = _locate(beat, bad_loss, forward, checked, backward)
        self._session.writer.mark(self.non_finite)
        if self._session.writer.writes:
            messages.log(marks.describe_non_finite(self.non_finite), logging.ERROR)
        return self._may_snap

    def _watch(self, beat: Beat, norm: float | None) -> None:
        self._recent.append(beat)
        self._allowance = min(self._allowance + 1 / max(beat.step / 20, 100), _BURST)
        for cause, value in (("loss", beat.loss), ("gradient_norm", norm)):
            level = self._levels[cause]
            if not level.jumps(value) or value is None:
                continue
            # A jump of the loss is what users look for, so it takes over from one of the norm.
            follows = self._open is not None and self._open.cause != "loss" and cause == "loss"
            if follows or (self._open is None and self._allowance >= 1):
                self._allowance -= not follows
                self._open = marks.Spike(
                    beat.step, cause, value, level.usual, (), (), (), (), beat.epoch, beat.batch
                )
                self.snapshot_wanted = self._may_snap
        if self._open and beat.step >= self._open.step + STEPS_AFTER:
            self._write_spike()

    def _write_spike(self) -> None:
        spike, self._open = self._open, None
        if spike is None:
            return
        rows = [dict(zip(beat.paths, beat.norms.tolist(), strict=True)) for beat in self._recent]
        paths = tuple(dict.fromkeys(path for row in rows for path in row))
        self._session.writer.mark(
            replace(
                spike,
                steps=tuple(beat.step for beat in self._recent),
                losses=tuple(math.nan if beat.loss is None else beat.loss for beat in self._recent),
                paths=paths,
                norms=tuple(tuple(float(f"{row.get(path, math.nan):.6g}") for path in paths) for row in rows),
            )
        )


def _locate(
    beat: Beat, bad_loss: bool, forward: str | None, checked: bool, backward: str | None
) -> marks.NonFinite:
    path, phase = forward, "forward"
    if forward is None and bad_loss:
        phase = "loss" if checked else "unknown"
    elif forward is None and backward is not None:
        path, phase = backward, "backward"
    elif forward is None:
        # The backward pass runs from the last layer, so the fault is at or just after this one.
        path, phase = beat.paths[int(np.flatnonzero(~np.isfinite(beat.norms))[-1])], "backward"
    return marks.NonFinite(beat.step, path, phase, phase == "backward", beat.epoch, beat.batch)

"""Feeds each update to the checks for spikes and non-finite values, and writes its scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tb_layerview._core import marks, paths
from tb_layerview._session.session import Session
from tb_layerview._training.vitals import Beat, Vitals
from tb_layerview.torch._checks import Trail
from tb_layerview.torch._sharding import job_norms


class _Update(NamedTuple):
    beat: Beat
    trail: Trail
    scalars: dict[str, float]


class Pulse:
    """A loop logs its loss after the update, so each update waits here until the next begins."""

    def __init__(self, session: Session, prefix: str, on_non_finite: Callable[[int], None]) -> None:
        self.vitals = Vitals(session)
        self._session = session
        self._prefix = prefix
        self._on_non_finite = on_non_finite
        self._waiting: _Update | None = None
        self._harmless: set[str] = set()
        """Layers whose output is not finite on healthy steps, such as attention masks."""

    def measure(
        self, step: int, gradients: Mapping[str, Any], scale: float, optimizer: Any, trail: Trail
    ) -> None:
        layers, norms = job_norms(self._session.group, gradients)
        beat = Beat(step, None, layers, norms / scale)
        scalars = {"gradient_norm": beat.norm, "learning_rate": optimizer.param_groups[0].get("lr")}
        self._waiting = _Update(beat, trail, {n: float(x) for n, x in scalars.items() if x is not None})

    def skip(self, step: int, trail: Trail) -> None:
        self._session.writer.mark(marks.Skipped(step))
        self._waiting = _Update(Beat(step, None, (), np.empty(0)), trail, {})

    def finish(self, *, thorough: bool) -> None:
        """Ends the update at once if it is broken. `thorough` steps also learn what is harmless."""
        if self._waiting is None or self.vitals.non_finite:
            return
        norm, forward = self._waiting.beat.norm, self._waiting.trail.forward
        if norm is not None and math.isfinite(norm):
            if thorough:
                self._harmless = set(forward.broken())
        elif norm is not None or self._output_is_broken(self._waiting.trail):
            self.settle()

    def settle(self) -> None:
        update, self._waiting = self._waiting, None
        if update is None:
            return
        session, beat, trail = self._session, update.beat, update.trail
        named = {paths.join(self._prefix, name): value for name, value in update.scalars.items()}
        session.scalars.add(
            {n: x for n, x in named.items() if n not in session.scalars.users_names}, beat.step
        )

        loss, norm = self._users_loss(beat.step), beat.norm
        forward = backward = None
        if not self.vitals.non_finite:
            bad_norm = norm is not None and not math.isfinite(norm)
            if bad_norm or (loss is not None and not math.isfinite(loss)):
                forward, backward = self._first_forward(trail), trail.first_backward(beat.paths)
                if loss is None and bad_norm and trail.output_gradients.broken():
                    loss = math.nan
            elif norm is None and self._output_is_broken(trail):
                forward, loss = self._first_forward(trail), math.nan
        beat = beat._replace(loss=loss)
        if self.vitals.observe(beat, forward=forward, backward=backward, checked=bool(trail.forward)):
            self._on_non_finite(beat.step)

    def _users_loss(self, step: int) -> float | None:
        return self._session.scalars.losses(step).get("loss")

    def _first_forward(self, trail: Trail) -> str | None:
        return next((path for path in trail.forward.broken() if path not in self._harmless), None)

    def _output_is_broken(self, trail: Trail) -> bool:
        """For updates with no gradient norm to go by."""
        return bool(trail.forward) and trail.forward.order()[-1] in trail.forward.broken()

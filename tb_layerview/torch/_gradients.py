"""The norms of a model's gradients: as the optimizer gets them, and from before the loop clipped them."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._measuring import merging
from tb_layerview._training.step_report import GradientNorms
from tb_layerview.torch import _norms, _sharding


class After(enum.IntEnum):
    """The events at which gradients are whole. Norms are taken at the last one that the loop has."""

    BACKWARD = 0
    UNSCALING = 1
    PREPARING = 2
    """A function of `torch.nn.utils` is about to clip them."""


class _Taken(NamedTuple):
    event: After
    paths: tuple[str, ...]
    norms: Any


class Gradients:
    def __init__(
        self, workers: merging.Workers | None, fetch: Callable[[Any], NDArray[Any]], *, is_reduced: bool
    ) -> None:
        """Unless a backward pass `is_reduced` over the workers, what it leaves is no norm of the step's."""
        self._workers, self._fetch = workers, fetch
        self._least = After.BACKWARD if is_reduced else After.PREPARING
        self._expected = self._heard = self._least
        self._taken: list[_Taken] = []
        self._clips = self._was_unchanged = False

    def note(self, event: After, gradients: Mapping[str, Any]) -> None:
        """A loop may clip part by part, or again after each batch that it accumulates."""
        if event is After.BACKWARD:
            self._taken = []
        self._heard = max(self._heard, event)
        known = {path for each in self._taken if each.event >= event for path in each.paths}
        if event >= self._expected and (fresh := {p: x for p, x in gradients.items() if p not in known}):
            self._taken.append(_Taken(event, tuple(fresh), _norms.norms(self._own(fresh))))

    def norms(
        self, gradients: Mapping[str, Any], scale: float
    ) -> tuple[GradientNorms | None, GradientNorms | None]:
        """As they are, and before clipping. Of sharded gradients only the first worker learns them."""
        if not gradients:
            return None, None
        taken = [each for each in self._taken if each.event >= self._heard and gradients.keys() & each.paths]
        self._taken = [each for each in self._taken if not gradients.keys() >= set(each.paths)]
        if taken or not self._taken:
            self._expected, self._heard = self._heard, self._heard if self._taken else self._least
        own = self._own(gradients)
        vector = _norms.norms(own)
        parts = [each.norms.to(vector.device) for each in taken]
        values = _norms.on_host(torch.cat([vector, *parts]) if taken else vector, own, self._fetch)
        if self._workers and _sharding.any_sharded(gradients):
            if (merged := merging.norms(self._workers, values.tolist())) is None:
                return None, None
            values = np.array(merged)
        paths, values = tuple(gradients), values / scale
        now = GradientNorms.of_weights(paths, values[: len(paths)])
        if not taken:
            return now, None
        latest = dict(zip(itertools.chain(paths, *(each.paths for each in taken)), values, strict=True))
        before = GradientNorms.of_weights(paths, np.array([latest[path] for path in paths]))
        clipped = taken[-1].event is After.PREPARING or self._is_clipped_by_hand(before, now, own[0].dtype)
        return now, before if clipped else None

    def _is_clipped_by_hand(self, before: GradientNorms, now: GradientNorms, dtype: Any) -> bool:
        """A loop that divides by a whole number from its first step on is averaging, or unscaling."""
        ratio = before.total / now.total if now.total else 1.0
        if not math.isfinite(ratio):
            return False
        unchanged, rounding = ratio < 1 + 1e-6, max(torch.finfo(dtype).eps, 1e-5) * ratio
        self._clips |= not unchanged and (self._was_unchanged or abs(ratio - round(ratio)) > rounding)
        self._was_unchanged = unchanged
        return self._clips

    def _own(self, gradients: Mapping[str, Any]) -> list[Any]:
        if not _sharding.any_sharded(gradients):
            return list(gradients.values())
        first = self._workers is None or self._workers.rank == 0
        return [_sharding.counted_here(gradient, first=first) for gradient in gradients.values()]


def present(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {path: gradient for path, weight in weights.items() if (gradient := weight.grad) is not None}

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
from tb_layerview.torch._nested import all_tensors

_MOST_LOSSES = 16


class After(enum.IntEnum):
    """The events at which gradients are whole. Norms are taken at the last one that the loop has."""

    BACKWARD = 0
    UNSCALING = 1
    PREPARING = 2
    """A function of `torch.nn.utils` is about to clip them."""


class Norms(NamedTuple):
    now: GradientNorms | None = None
    unclipped: GradientNorms | None = None
    broken_start: bool = False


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
        self._losses: list[Any] = []
        self._clips = self._was_unchanged = False

    def note(self, event: After, gradients: Mapping[str, Any]) -> None:
        """A loop may clip part by part, or again after each batch that it accumulates."""
        if event is After.BACKWARD:
            self._taken = []
        self._heard = max(self._heard, event)
        known = {path for each in self._taken if each.event >= event for path in each.paths}
        if event >= self._expected and (fresh := {p: x for p, x in gradients.items() if p not in known}):
            self._taken.append(_Taken(event, tuple(fresh), _norms.norms(self._own(fresh))))

    def start_from(self, tensors: Any) -> None:
        """A backward pass began with these. The latest losses among them are read with the norms."""
        losses = [x for x in all_tensors(tensors) if type(x) is torch.Tensor and x.numel() == 1]
        self._losses = [*self._losses, *(x.detach().reshape(1) for x in losses)][-_MOST_LOSSES:]

    def norms(self, gradients: Mapping[str, Any], scale: float) -> Norms:
        """Of sharded gradients only the first worker learns them."""
        losses, self._losses = self._losses, []
        if not gradients:
            return Norms()
        taken = [each for each in self._taken if each.event >= self._heard and gradients.keys() & each.paths]
        self._taken = [each for each in self._taken if not gradients.keys() >= set(each.paths)]
        if taken or not self._taken:
            self._expected, self._heard = self._heard, self._heard if self._taken else self._least
        own = self._own(gradients)
        vector = _norms.norms(own)
        parts = [x.to(vector.device) for x in (*(each.norms for each in taken), *losses)]
        values = _norms.on_host(torch.cat([vector, *parts]) if parts else vector, own, self._fetch)
        values, starts = np.split(values, [len(values) - len(losses)])
        if self._workers and _sharding.any_sharded(gradients):
            if (merged := merging.norms(self._workers, values.tolist())) is None:
                return Norms()
            values = np.array(merged)
        paths, values = tuple(gradients), values / scale
        now = GradientNorms.of_weights(paths, values[: len(paths)])
        found = Norms(now, broken_start=not np.isfinite(starts).all())
        if not taken:
            return found
        latest = dict(zip(itertools.chain(paths, *(each.paths for each in taken)), values, strict=True))
        before = GradientNorms.of_weights(paths, np.array([latest[path] for path in paths]))
        clipped = taken[-1].event is After.PREPARING or self._is_clipped_by_hand(before, now, own[0].dtype)
        return found._replace(unclipped=before) if clipped else found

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

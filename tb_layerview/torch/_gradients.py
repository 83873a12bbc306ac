"""The norms of a model's gradients: as the optimizer gets them, and from before the loop clipped them."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tb_layerview._core.kinds import GRADIENTS
from tb_layerview._measuring import merging
from tb_layerview._training.step_report import GradientNorms
from tb_layerview.torch import _internals, _norms, _shards
from tb_layerview.torch._engines.base import Engine, Pending
from tb_layerview.torch._nested import all_tensors

_MOST_LOSSES = 16


class After(enum.IntEnum):
    """The events at which gradients are whole. Norms are taken at the last one that the loop has."""

    BACKWARD = 0
    UNSCALING = 1
    PREPARING = 2
    """A function of `torch.nn.utils`, or an engine's, is about to clip them."""


class Norms(NamedTuple):
    now: GradientNorms | None = None
    unclipped: GradientNorms | None = None
    broken_start: bool = False


class AtUpdate(NamedTuple):
    changing: tuple[str, ...]
    """The paths of the weights."""
    gradients: dict[str, Any]
    read_norms: Callable[[], Norms]
    scale: float | None
    """Of the gradients, against those that the optimizer applies. None if the update is skipped."""


class _Taken(NamedTuple):
    event: After
    paths: tuple[str, ...]
    norms: Any


class Gradients:
    def __init__(
        self,
        engine: Engine,
        workers: merging.Workers | None,
        fetch: Callable[[Any], NDArray[Any]],
        missing: Callable[[str], None] | None,
    ) -> None:
        """`missing` is told why gradients cannot be recorded. It is None if they are not wanted."""
        self.engine, self._workers, self._fetch, self._missing = engine, workers, fetch, missing
        # What a backward pass leaves is no norm of the step's until it is reduced over the workers.
        self._least = After.BACKWARD if workers is None or engine.reduces else After.PREPARING
        self._expected = self._heard = self._least
        self._taken: list[_Taken] = []
        self._losses: list[Any] = []
        self._backward: tuple[Any, dict[str, tuple[Any, int]]] = None, {}
        """What the running backward pass began with, and the gradients that it found, with their versions."""
        self._clips = self._was_unchanged = False

    def before_backward(self, tensors: Any, weights: Mapping[str, Any]) -> None:
        found = {} if self.engine.hides_gradients else self.engine.gradients(weights)
        self._backward = tensors, {path: (x, _internals.version(x)) for path, x in found.items()}

    def after_backward(self, weights: Mapping[str, Any], *, after_a_pass: bool) -> bool:
        """Whether it was this model's. If so, the losses that it began with are read with the norms."""
        (starts, before), self._backward = self._backward, (None, {})
        if self.engine.hides_gradients:
            ours = after_a_pass
        else:
            ours = any(
                not _is_same(x, *before.get(p, (None, 0))) for p, x in self.engine.gradients(weights).items()
            )
        losses = [x for x in all_tensors(starts) if ours and type(x) is torch.Tensor and x.numel() == 1]
        # The next replay of a CUDA graph writes over a loss.
        self._losses = [*self._losses, *(x.detach().reshape(1).clone() for x in losses)][-_MOST_LOSSES:]
        return ours

    def note(self, event: After, weights: Mapping[str, Any], only: list[Any] | None = None) -> None:
        """A loop may clip `only` some gradients at a time, or again after each batch that it accumulates."""
        ids = set(map(id, only or ()))
        gradients = {p: x for p, x in self.engine.gradients(weights).items() if only is None or id(x) in ids}
        if not gradients:
            return
        if event is After.BACKWARD:
            self._taken = []
        self._heard = max(self._heard, event)
        known = {path for each in self._taken if each.event >= event for path in each.paths}
        fresh = {path: x for path, x in gradients.items() if path not in known and event >= self._expected}
        if fresh := _shards.summed(fresh, self._workers) or {}:
            self._taken.append(_Taken(event, tuple(fresh), _norms.norms(self._own(fresh))))

    def take(self, weights: Mapping[str, Any], scale: float | None, *, snapshot: bool) -> AtUpdate:
        """At an update. `scale` is None if that is skipped."""
        present, pending = self.engine.gradients(weights) if scale else {}, self.engine.pending()
        changing = tuple(weights if GRADIENTS in self.engine.lacks else present)
        needed = self._missing or (pending and pending.skips)
        gradients = _shards.summed(present, self._workers) if needed else {}
        if gradients is None and self._missing:
            self._missing(_shards.UNREDUCED)
        read = self.norms(gradients or {}, scale or 1.0)
        if not (gradients and pending and scale):
            return AtUpdate(changing, gradients or {}, read, scale)
        norms, scale = self._as_applied(
            read(), pending, scale, shared=snapshot and _shards.are_spread(gradients)
        )
        if scale and self._missing:
            return AtUpdate(changing, gradients, lambda: norms, scale)
        return AtUpdate(changing if scale else (), {}, Norms, scale)

    def norms(self, gradients: Mapping[str, Any], scale: float) -> Callable[[], Norms]:
        """Takes them where they are. The result reads them; of sharded ones, on the first worker alone."""
        losses, self._losses = self._losses, []
        if not gradients:
            return Norms
        taken = [each for each in self._taken if each.event >= self._heard and gradients.keys() & each.paths]
        self._taken = [each for each in self._taken if not gradients.keys() >= set(each.paths)]
        if taken or not self._taken:
            self._expected, self._heard = self._heard, self._heard if self._taken else self._least
        own, spread = self._own(gradients), _shards.are_spread(gradients)
        vector = _norms.norms(own)
        parts = [x.to(vector.device) for x in (*(each.norms for each in taken), *losses)]
        vector, paths = torch.cat([vector, *parts]) if parts else vector, tuple(gradients)

        def read() -> Norms:
            values = _norms.on_host(vector, own, self._fetch)
            values, starts = np.split(values, [len(values) - len(losses)])
            if self._workers and spread:
                if (merged := merging.norms(self._workers, values.tolist())) is None:
                    return Norms()
                values = np.array(merged)
            found = self._compared(paths, values / scale, taken, own[0].dtype)
            return found._replace(broken_start=not np.isfinite(starts).all())

        return read

    def _as_applied(
        self, norms: Norms, pending: Pending, scale: float, *, shared: bool
    ) -> tuple[Norms, float | None]:
        """The norms once an engine has clipped the gradients, and their scale then; None if it skips.

        Only if that is to be `shared` do the other workers learn it.
        """
        rest = self.norms(pending.others, scale)().now
        total = math.hypot(norms.now.total, rest.total if rest else 0) if norms.now else None
        if shared and self._workers:
            total = self._workers.broadcast("norm", total)
        if total is None or not math.isfinite(total):
            return (Norms(), None) if total is not None and pending.skips else (norms, scale)
        factor = max((total + 1e-6) / pending.limit, 1) if pending.limit else 1
        if norms.now and pending.limit:
            norms = norms._replace(
                now=replace(norms.now, values=norms.now.values / factor), unclipped=norms.now
            )
        return norms, scale * factor

    def _compared(
        self, paths: tuple[str, ...], values: NDArray[Any], taken: list[_Taken], dtype: Any
    ) -> Norms:
        """`values` are the norms at `paths`, and then those that were `taken` earlier."""
        now = GradientNorms.of_weights(paths, values[: len(paths)])
        if not taken:
            return Norms(now)
        latest = dict(zip(itertools.chain(paths, *(each.paths for each in taken)), values, strict=True))
        before = GradientNorms.of_weights(paths, np.array([latest[path] for path in paths]))
        clipped = taken[-1].event is After.PREPARING or self._is_clipped_by_hand(before, now, dtype)
        return Norms(now, before if clipped else None)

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
        return _shards.counted_here(gradients, first=self._workers is None or self._workers.rank == 0)


def _is_same(gradient: Any, before: Any, version: int) -> bool:
    return gradient is before and _internals.version(gradient) == version

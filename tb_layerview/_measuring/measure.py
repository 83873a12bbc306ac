"""From tensors to histograms, where the tensors live and while their owner waits."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram, histogram_of, with_statistics
from tb_layerview._core.parallel import in_parallel
from tb_layerview._core.pieces import STRETCH, HostPiece, Piece, Zeros
from tb_layerview._measuring import drift, merging, units
from tb_layerview._measuring.dispatch import adapter_of, is_spread, pieces_of, unwrap
from tb_layerview._measuring.merging import Workers

_SIDE_BY_SIDE = range(2**15, STRETCH + 1)
"""Sizes at which threads take a host tensor each. Smaller ones hold the GIL; larger ones are split."""
_MOST_WAITING = 2**23
"""Elements. A tensor that waits may be a temporary, such as an update."""


class _Tensor(NamedTuple):
    pieces: Sequence[Piece]
    statistics: dict[str, float]

    def histogram(self) -> Histogram:
        found = histogram_of(self.pieces)
        return with_statistics(found, **self.statistics) if self.statistics else found


class Measurements:
    """Tensors of one kind at one step. None may change until `histograms` has returned."""

    def __init__(
        self, kind: str, guard: Guard, group: Workers | None, origins: drift.Origins | None, *, writes: bool
    ) -> None:
        """With `origins`, each tensor's drift from them is measured too."""
        self._kind, self._guard, self._group, self._origins = kind, guard, group, origins
        self._writes = writes
        self._found: dict[str, Histogram | None] = {}
        self._spread: dict[str, Any] = {}
        self._waiting: dict[str, _Tensor] = {}
        self._waiting_size = 0

    def reading(self, path: str | None) -> contextlib.AbstractContextManager[object]:
        """A fault in this block costs one tensor."""
        return self._guard(f"Cannot read the {self._kind}", path)

    def add(self, path: str, value: Any, size: int = 0, *, scale: float = 1.0) -> None:
        """Zeros make up what `value` lacks of `size` elements, as for the rows of a sparse gradient."""
        value = unwrap(value) if scale == 1 else unwrap(value) / scale
        if self._group and is_spread(value):
            self._spread[path] = value
        elif self._writes:
            pieces = pieces_of(value)
            stored = sum(piece.size for piece in pieces)
            pieces += [Zeros(size - stored)] if size > stored else []
            origins = self._origins
            moved = {"drift": origins.distance(path, drift.sample(pieces), stored)} if origins else {}
            self._measure(path, _Tensor(pieces, moved))

    def add_difference(self, path: str, after: Any, before: Any) -> None:
        if not is_spread(after):
            after, before = adapter_of(after).native(after), adapter_of(before).native(before)
        self.add(path, after - before)

    def add_outputs(
        self,
        path: str,
        outputs: Sequence[Any],
        function: str | None,
        axis: int = -1,
        masks: Sequence[Any] | None = None,
    ) -> None:
        """One histogram for all of a layer's calls in a batch, without the masked positions."""
        kept = [unmasked(x, mask) for x, mask in zip(outputs, masks or [None] * len(outputs), strict=True)]
        self._measure(path, _Tensor(pieces_of(*kept), units.judge(kept, function, axis)._asdict()))

    def histograms(self) -> dict[str, Histogram]:
        """Every worker of a group must call this."""
        self._measure_waiting()
        found = {path: histogram for path, histogram in self._found.items() if histogram}
        if self._group:
            found |= merging.histograms(self._group, self._spread, self._kind, self._origins, self._guard)
        return found

    def _measure(self, path: str, tensor: _Tensor) -> None:
        size = sum(piece.size for piece in tensor.pieces)
        # A device's work stays on the caller's thread, which has its stream and its gradient mode.
        if size in _SIDE_BY_SIDE and all(isinstance(piece, HostPiece) for piece in tensor.pieces):
            self._found[path], self._waiting[path] = None, tensor
            self._waiting_size += size
            if self._waiting_size >= _MOST_WAITING:
                self._measure_waiting()
        else:
            self._found[path] = tensor.histogram()

    def _measure_waiting(self) -> None:
        waiting, self._waiting, self._waiting_size = self._waiting, {}, 0
        with self.reading(None):
            self._found.update(zip(waiting, in_parallel(_Tensor.histogram, [*waiting.values()]), strict=True))


def unmasked(output: Any, mask: Any) -> Any:
    if mask is None or not len(mask.shape) or tuple(output.shape[: len(mask.shape)]) != tuple(mask.shape):
        return output
    return adapter_of(output).native(output)[adapter_of(mask).native(mask)]

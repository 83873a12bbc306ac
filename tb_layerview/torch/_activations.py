"""The activations of one snapshot step, measured as they are made and pooled at its end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tb_layerview._core import paths
from tb_layerview._core.guard import Guard
from tb_layerview._core.histogram import Histogram
from tb_layerview._measuring import pooling
from tb_layerview.torch import _internals
from tb_layerview.torch._taps import Tap


@dataclass
class _Pass:
    calls: dict[str, list[pooling.Call]] = field(default_factory=lambda: defaultdict(list))
    followed: bool = False
    """Whether a backward pass through it would be noticed."""
    backward: int | None = None


class Activations:
    """Only passes whose gradients reach the optimizer count, as far as that can be seen."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int | None, ...]] = {}
        self._passes = [_Pass()]
        self._axis = -1

    def add(self, tap: Tap, index: int, tensor: Any) -> None:
        # An activation module does not know its layout, which is that of the layer before it.
        self._axis = tap.axis or self._axis
        if not tap.path and any(tap.module.children()):
            return
        path = paths.join(tap.path, f"output_{index}") if index else tap.path or "output"
        call = pooling.measure(tensor, None if index else tap.function, self._axis)
        self.shapes[path] = (None, *tensor.shape[1:]) if tensor.dim() else ()
        pooling.append(self._passes[-1].calls[path], call)

    def end_pass(self, outputs: Iterable[Any], parameters: Iterable[Any]) -> None:
        ended = self._passes[-1]
        self._passes.append(_Pass())

        def reached(gradient: Any) -> None:
            ended.backward = _internals.backward_pass()
            if all(parameter.grad is None for parameter in parameters):
                # zero_grad threw the earlier ones away, as after a GAN's other update.
                self._passes = [each for each in self._passes if each.backward in (None, ended.backward)]

        for output in outputs:
            if output.grad_fn is not None:
                ended.followed = True
                output.register_hook(reached)

    def histograms(self, guard: Guard) -> dict[str, Histogram]:
        passes = self._passes
        if any(each.backward is not None for each in passes):
            passes = [each for each in passes if each.backward is not None or not each.followed]
        calls: dict[str, list[pooling.Call]] = defaultdict(list)
        for each in passes:
            for path, found in each.calls.items():
                calls[path] += found
        return pooling.pooled(calls, guard)

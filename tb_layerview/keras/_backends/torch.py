"""Steps on PyTorch. Taps only collect tensors, which `torch.compile` traces without a break."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tb_layerview.keras._backends import base
from tb_layerview.torch._checks import has_witness, norms, witness

_LARGE = 2**14


class Torch(base.Backend):
    traces = False

    def batches(self, model: Any, mode: str, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        return None, list(arguments[0])

    def function(self, model: Any, mode: str, original: Any, around: base.Around | None) -> base.StepFunction:
        def call(state: Any, batch: Any) -> tuple[Any, dict[str, Any], Any]:
            if around is None:
                return original([batch]), {}, None
            grad = torch.is_grad_enabled()

            def run() -> Any:
                with torch.set_grad_enabled(grad):
                    return original([batch])

            with torch.no_grad():
                return *around(run, None), None

        return call

    def keep(self, value: Any) -> Any:
        return value.detach().clone()

    def condenser(self, model: Any) -> Callable[[Any], Any] | None:
        # Outputs that outlive the backward pass cost fresh pages on every step. Compiled, this would
        # cost a second graph.
        return None if self.is_compiled(model) else _condensed

    def squares(self, tensors: Sequence[Any]) -> Any:
        return torch.stack(norms(tensors)).square()

    def all_finite(self, tensors: Sequence[Any]) -> Any:
        return all(math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in tensors)


def _condensed(outputs: Any) -> Any:
    large = type(outputs) is torch.Tensor and not outputs.is_nested and outputs.numel() > _LARGE
    return witness(outputs) if large and has_witness(outputs) else outputs


BACKEND = Torch()

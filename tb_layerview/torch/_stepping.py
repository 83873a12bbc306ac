"""Tells a listener of each update of an optimizer, including those that loss scaling skips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from tb_layerview._core.errors import ArgumentTypeError


class Listener(Protocol):
    def before_update(self, scale: float) -> None:
        """The gradients are in place, multiplied by `scale`."""

    def after_update(self, *, skipped: bool) -> None: ...


def unwrap(optimizer: Any, scaler: Any) -> tuple[Any, Any]:
    """The real optimizer inside a wrapper such as Accelerate's, and its scaler if that is enabled."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer, scaler = inner, scaler or getattr(optimizer, "scaler", None)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentTypeError(
            f"optimizer must be a torch.optim.Optimizer or None, not {type(optimizer).__name__}."
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise ArgumentTypeError(
            f"scaler must be a torch.amp.GradScaler or None, not {type(scaler).__name__}."
        )
    return optimizer, scaler if scaler is not None and scaler.is_enabled() else None


class Stepping:
    def __init__(self, optimizer: Any, scaler: Any, listener: Listener) -> None:
        self.optimizer = optimizer
        self.updates = 0
        self._listener = listener
        self._begun = False
        self._scaler = scaler
        # torch.compile leaves them alone if the optimizer's step is compiled.
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]
        if scaler is not None:
            _ScalerStep.of(scaler).steppings.append(self)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._scaler is not None:
            _ScalerStep.of(self._scaler).leave(self)
            self._scaler = None

    def skip(self) -> None:
        self._listener.after_update(skipped=True)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._begun = False
        if not callable(closure):
            self._begin()
            return None

        def watched() -> Any:
            # The gradients exist only once the closure has run. L-BFGS runs it several times.
            loss = closure()
            if not self._begun:
                self._begin()
            return loss

        return (
            ((args[0], watched, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": watched})
        )

    def _begin(self) -> None:
        self._begun = True
        if not self._overflowed():
            # A fused optimizer gets its gradients still scaled, and unscales them itself.
            scale = getattr(self.optimizer, "grad_scale", None)
            self._listener.before_update(1.0 if scale is None else float(scale))

    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Where a subclass calls its parent's step, the hooks run twice.
        if self._begun:
            self._begun = False
            self.updates += 1
            self._listener.after_update(skipped=self._overflowed())

    def _overflowed(self) -> bool:
        return bool(getattr(self.optimizer, "found_inf", False))


class _ScalerStep:
    """Stands in for `scaler.step`, which does not call the optimizer when it skips an update."""

    def __init__(self, scaler: Any) -> None:
        self.steppings: list[Stepping] = []
        self._scaler = scaler
        self._replaced = vars(scaler).get("step")
        self._step: Callable[..., Any] = scaler.step

    @classmethod
    def of(cls, scaler: Any) -> _ScalerStep:
        if "_layerview" not in vars(scaler):
            scaler._layerview = cls(scaler)
            scaler.step = torch.compiler.disable(scaler._layerview.step)
        found: _ScalerStep = scaler._layerview
        return found

    def leave(self, stepping: Stepping) -> None:
        self.steppings.remove(stepping)
        if not self.steppings:
            del self._scaler._layerview, self._scaler.step
            if self._replaced is not None:
                self._scaler.step = self._replaced

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        inner = unwrap(optimizer, None)[0] if isinstance(optimizer, torch.optim.Optimizer) else None
        before = [(each, each.updates) for each in self.steppings if each.optimizer is inner]
        result = self._step(optimizer, *args, **kwargs)
        for stepping, updates in before:
            if stepping.updates == updates:
                stepping.skip()
        return result

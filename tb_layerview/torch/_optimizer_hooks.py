"""Tells a listener of each update of an optimizer, including those that loss scaling skips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview.torch import _internals


class Listener(Protocol):
    """It guards against its own faults."""

    def before_update(self, optimizer: Any) -> None:
        """The gradients are in place, and `optimizer` is about to apply them."""

    def after_update(self) -> None: ...

    def skipped(self) -> None: ...


def unwrap(optimizer: Any, scaler: Any) -> tuple[list[Any], Any]:
    """The optimizers that take hooks, from a wrapper such as Accelerate's inwards, and an enabled scaler."""
    chain, level = list[Any](), optimizer
    while level is not None and not any(level is each for each in chain):
        chain.append(level)
        scaler = scaler or _scaler_of(level)
        level = _inner(level)
    hooked = [x for x in chain if isinstance(x, torch.optim.Optimizer) and _internals.takes_step_hooks(x)]
    if chain and not hooked and not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ArgumentTypeError(
            "optimizer must be a torch.optim.Optimizer, a wrapper around one, or None, not "
            f"{type(optimizer).__name__}."
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise ArgumentTypeError(
            f"scaler must be a torch.amp.GradScaler or None, not {type(scaler).__name__}."
        )
    return hooked, scaler if scaler is not None and scaler.is_enabled() else None


def _inner(wrapper: Any) -> Any:
    """Wrappers agree on no name for it. One that holds several stands for them all."""
    held = {
        id(x): x for x in getattr(wrapper, "__dict__", {}).values() if isinstance(x, torch.optim.Optimizer)
    }
    named = getattr(wrapper, "optimizer", None)
    return named if hasattr(named, "param_groups") else held.popitem()[1] if len(held) == 1 else None


def _scaler_of(wrapper: Any) -> Any:
    scaler = getattr(wrapper, "scaler", None)
    return scaler if isinstance(scaler, torch.amp.GradScaler) else None


def loss_scale(optimizer: Any) -> float | None:
    """What the gradients are still multiplied by; None if the update is skipped.

    A fused optimizer is called in either case, and unscales the gradients itself.
    """
    scale = getattr(optimizer, "grad_scale", None)
    return None if getattr(optimizer, "found_inf", False) else 1.0 if scale is None else float(scale)


class OptimizerHooks:
    """An update begins in the innermost optimizer, and ends with the outermost one that is running."""

    def __init__(self, chain: list[Any], scaler: Any, listener: Listener) -> None:
        self.chain = chain
        self.updates = 0
        self.listener = listener
        self._begun = False
        self._running: set[int] = set()
        self._scaler = scaler
        # torch.compile leaves them alone if the optimizer's step is compiled.
        before, after = torch.compiler.disable(self._before), torch.compiler.disable(self._after)
        self._handles = [each.register_step_pre_hook(before) for each in chain]
        self._handles += [each.register_step_post_hook(after) for each in chain]
        if scaler is not None:
            _ScalerStep.of(scaler).hooks.append(self)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._scaler is not None:
            _ScalerStep.of(self._scaler).leave(self)
            self._scaler = None

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer is not self.chain[-1]:
            self._running.add(id(optimizer))
            return None
        if self._begun and self._running:
            return None  # A wrapper calls it again within one update.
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
        self.listener.before_update(self.chain[-1])

    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.discard(id(optimizer))
        # Where a subclass calls its parent's step, the hooks run twice.
        if self._begun and not self._running:
            self._begun = False
            self.updates += 1
            self.listener.after_update()


class _ScalerStep:
    """Takes the place of `scaler.step`, which does not call the optimizer when it skips an update."""

    def __init__(self, scaler: Any) -> None:
        self.hooks: list[OptimizerHooks] = []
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

    def leave(self, hooks: OptimizerHooks) -> None:
        self.hooks.remove(hooks)
        if not self.hooks:
            del self._scaler._layerview, self._scaler.step
            if self._replaced is not None:
                self._scaler.step = self._replaced

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        levels = [optimizer, inner := _inner(optimizer), _inner(inner)]
        before = [(each, each.updates) for each in self.hooks if any(x is each.chain[-1] for x in levels)]
        result = self._step(optimizer, *args, **kwargs)
        for hooks, updates in before:
            if hooks.updates == updates:
                hooks.listener.skipped()
        return result

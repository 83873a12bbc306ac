"""Host calls from functions that JAX is tracing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np


class Copies:
    """Those of one function, under `pmap`, `shard_map` or a named `vmap`."""

    first_only = False
    """Whether the host hears from the first alone, as it must if the function advances the step."""


class JaxTracer:
    def __init__(self) -> None:
        self.used = False
        self.has_pure_calls = False
        """Whether a function records through calls that have no effect for JAX to wait for."""
        self._copies: weakref.WeakKeyDictionary[Any, Copies] = weakref.WeakKeyDictionary()
        # The function moved in JAX 0.10.
        self._top_trace = getattr(jax.extend.core, "find_top_trace", None) or jax.core.find_top_trace

    def is_tracing(self) -> bool:
        return type(self._top_trace(())).__name__ != "EvalTrace"

    def function(self) -> Any:
        """The outermost, since a branch or an inner `jit` runs as a part of it."""
        found, trace = None, self._top_trace(())
        while trace is not None:
            found = trace if type(trace).__name__ == "DynamicJaxprTrace" else found
            trace = getattr(trace, "parent_trace", None)
        return found

    def axes(self) -> list[Any]:
        """The names of those along which the function has copies."""
        name = "unsafe_get_axis_names_DO_NOT_USE"
        return list((getattr(jax.extend.core, name, None) or getattr(jax.core, name))())

    def copy_number(self) -> Any:
        """Zero in the first copy."""
        return sum(map(jax.lax.axis_index, self.axes()), jnp.int32(0))

    def copies(self) -> Copies:
        function = self.function()
        return Copies() if function is None else self._copies.setdefault(function, Copies())

    def forbidding_function(self) -> Any:
        return None

    def operand(self, value: Any) -> Any:
        return jax.lax.stop_gradient(value)

    def call(self, host: Callable[..., None], operands: Sequence[Any]) -> Any:
        on_host, operands = self._for_host(host, operands)
        # Unlike io_callback, this one is allowed under grad, vmap and checkpoint.
        jax.debug.callback(on_host, *operands)

    def ask(self, host: Callable[..., bool], operands: Sequence[Any]) -> Any:
        on_host, operands = self._for_host(host, operands)
        # A schedule gives the same answer for the same step, which is all that "pure" asks for.
        answer = jax.pure_callback(
            lambda *values: np.bool_(on_host(*values)),
            jax.ShapeDtypeStruct((), bool),
            *operands,
            vmap_method="sequential",
        )
        # Copies that took different branches could wait for each other for ever.
        return jax.lax.pmax(answer.astype(int), tuple(self.axes())) > 0 if self.axes() else answer

    def _for_host(self, host: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        self.used = True
        copies = self.copies()

        def on_host(number: Any, *values: Any) -> Any:
            if not (copies.first_only and number is not None and np.asarray(number)):
                return host(*map(np.asarray, values))
            return None

        return on_host, [self.copy_number() if self.axes() else None, *operands]

    def skip(self) -> Any:
        return None

    def constant(self, answer: bool) -> Any:
        return jnp.asarray(answer)

    def await_host_calls(self) -> None:
        if self.used:
            jax.effects_barrier()
        if self.has_pure_calls:
            # A step that has failed is for its caller to find, and another thread may donate an array.
            with contextlib.suppress(RuntimeError):
                jax.block_until_ready(jax.live_arrays())


TRACER = JaxTracer()

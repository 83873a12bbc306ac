"""Host calls from functions that JAX is tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np


class JaxTracer:
    def __init__(self) -> None:
        self.used = False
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

    def forbidding_function(self) -> Any:
        return None

    def operand(self, value: Any) -> Any:
        return jax.lax.stop_gradient(value)

    def call(self, host: Callable[..., None], operands: Sequence[Any]) -> Any:
        self.used = True
        # Unlike io_callback, this one is allowed under grad, vmap and checkpoint.
        jax.debug.callback(lambda *values: host(*map(np.asarray, values)), *operands)

    def ask(self, host: Callable[..., bool], operands: Sequence[Any]) -> Any:
        self.used = True
        # A schedule gives the same answer for the same step, which is all that "pure" asks for.
        return jax.pure_callback(
            lambda *values: np.bool_(host(*map(np.asarray, values))),
            jax.ShapeDtypeStruct((), bool),
            *operands,
            vmap_method="sequential",
        )

    def skip(self) -> Any:
        return None

    def constant(self, answer: bool) -> Any:
        return jnp.asarray(answer)

    def await_host_calls(self) -> None:
        if self.used:
            jax.effects_barrier()


TRACER = JaxTracer()

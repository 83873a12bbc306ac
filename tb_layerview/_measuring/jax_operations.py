"""JAX's operations for measuring on a device. They run only inside `jit`, where none compiles by itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.pieces import working_dtype

_COMPARED = 2**18
"""Values in one turn of a loop, which bounds the memory where XLA does not fuse comparing with summing."""


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """The user's checks are meant for the user's code, and NaN is how an element is left out here."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@dataclass(frozen=True)
class JaxOperations:
    device: Any
    xp = jnp
    compiles = True

    def run(self, function: Callable[[Any, Any, Any], Any], static: Hashable, arrays: Any) -> Any:
        with lenient():
            return _compiled(function)(self, static, arrays)

    def after(self, arrays: Any, earlier: Any) -> Any:
        return jax.lax.optimization_barrier((arrays, earlier))[0]

    def working_dtype(self, values: Any) -> np.dtype[Any] | None:
        dtype = working_dtype(values.dtype)
        return dtype if jax.dtypes.canonicalize_dtype(dtype) == dtype and values.size < 2**31 else None

    def put(self, values: Any) -> Any:
        placed = isinstance(values, jax.Array) and values.devices() == {self.device}
        return values if placed else jax.device_put(values, self.device)

    def constant(self, make: Callable[..., NDArray[Any]], *arguments: Hashable) -> Any:
        return _constant(make, arguments)

    def copy(self, values: Any) -> Any:
        return values.copy()

    def to_numpy(self, values: Any) -> NDArray[Any]:
        return np.asarray(jax.device_get(values))

    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return values.astype(dtype)

    def min(self, values: Any) -> Any:
        return values.min(-1, keepdims=True)

    def max(self, values: Any) -> Any:
        return values.max(-1, keepdims=True)

    def sum(self, values: Any) -> Any:
        return values.sum(-1, keepdims=True)

    def sort(self, values: Any) -> Any:
        return jax.lax.sort(values, is_stable=False)

    def integers(self, values: Any) -> Any:
        return values.astype(np.int32)

    def count(self, flags: Any, axes: Sequence[int] = (-1,)) -> Any:
        return flags.sum(tuple(axes), np.int32, keepdims=True)

    def take(self, values: Any, positions: Any) -> Any:
        return jnp.take(values, positions, -1, mode="clip")

    def take_each(self, values: Any, positions: Any) -> Any:
        return jnp.take_along_axis(values, positions, -1, mode="clip")

    def search(self, ordered: Any, edges: Any) -> Any:
        # jnp.searchsorted cannot be traced in a shard_map that is manual over some axes.
        def halve(i: Any, below: Any) -> Any:
            further = jnp.minimum(below + (1 << jnp.int32(steps - 1 - i)), size)
            return jnp.where(self.take_each(ordered, further - 1) < edges, further, below)

        size = ordered.shape[1]
        steps = size.bit_length()
        return jax.lax.fori_loop(0, steps, halve, 0 * self.integers(ordered[:, :1] < edges))

    def count_below(self, values: Any, edges: Any) -> Any:
        # A scatter would be serial on a TPU, so each value is compared with each edge.
        def below(stretch: Any) -> Any:
            return (stretch[:, :, None] < edges[:, None, :]).sum(1, np.int32)

        def add(i: Any, counts: Any) -> Any:
            return counts + below(jax.lax.dynamic_slice_in_dim(values, i * step, step, 1))

        rows, size = values.shape
        step = min(_COMPARED // rows, size)
        return jax.lax.fori_loop(0, size // step, add, below(values[:, size - size % step :]))


@functools.cache
def _compiled(function: Callable[[Any, Any, Any], Any]) -> Any:
    return jax.jit(function, static_argnums=(0, 1))


@functools.lru_cache(maxsize=64)
def _constant(make: Callable[..., NDArray[Any]], arguments: tuple[Any, ...]) -> NDArray[Any]:
    """A program holds an array once, however many tensors use that same object."""
    array = make(*arguments)
    return array.astype(np.int32) if array.dtype.kind == "i" else array

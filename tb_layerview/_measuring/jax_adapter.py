"""JAX arrays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from tb_layerview._core.pieces import Piece, working_dtype
from tb_layerview._measuring import device
from tb_layerview._measuring.adapter import Adapter, Held, OnDevice, is_real
from tb_layerview._measuring.kernel import host_piece

_squares = jax.jit(lambda arrays: [jnp.square(x.astype(jnp.float32)).sum() for x in arrays])


class JaxAdapter(Adapter):
    def owns(self, value: Any) -> bool:
        return isinstance(value, (jax.Array, jax.core.Tracer))

    def is_real(self, value: Any) -> bool:
        # A typed random key has a dtype of its own kind.
        return isinstance(value.dtype, np.dtype) and is_real(value.dtype)

    def parts(self, value: Any) -> Any:
        return jnp.stack([value.real, value.imag], -1)

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, jax.core.Tracer)

    def is_spread(self, value: Any) -> bool:
        return not value.is_fully_addressable and not value.is_fully_replicated

    def to_numpy(self, value: Any) -> NDArray[Any]:
        return np.asarray(value)

    def hold(self, value: Any) -> Held:
        if value.is_ready():
            return np.array(value)
        # The caller may donate the array to its next step, which deletes it.
        return OnDevice(value.copy())

    def is_ready(self, value: Any) -> bool:
        return bool(value.is_ready())

    def fetch(self, values: Sequence[Any]) -> list[NDArray[Any]]:
        for value in values:
            value.copy_to_host_async()
        return super().fetch(values)

    def checksums(self, values: Sequence[Any]) -> list[Hashable]:
        if all(map(self.on_host, values)):
            return super().checksums(values)
        return [total.tobytes() for total in jax.device_get(_squares(list(values)))]

    def on_host(self, value: Any) -> bool:
        return all(each.platform == "cpu" for each in value.devices())

    def pieces(self, value: Any) -> list[Piece]:
        if len(value.devices()) == 1:
            return [self._piece(value)]
        if self.is_spread(value):
            return [self._piece(shard.data) for shard in value.addressable_shards if shard.replica_id == 0]
        distinct = {str(shard.index): shard.data for shard in value.addressable_shards}
        return [self._piece(data) for data in distinct.values()]

    def _piece(self, array: Any) -> Piece:
        if array.size <= device.SMALL or self.on_host(array):
            return host_piece(np.asarray(array))
        dtype = jax.dtypes.canonicalize_dtype(working_dtype(array.dtype))
        return device.DevicePiece(array.reshape(-1), array.size, np.dtype(dtype), _Operations())

    def native(self, value: Any) -> Any:
        # NumPy needs no compile for each new shape.
        return np.asarray(value) if self.on_host(value) and len(value.devices()) == 1 else value

    def count_true(self, flags: Any, axes: tuple[int, ...]) -> NDArray[np.int64]:
        counts = flags.sum(axes)
        if self.is_spread(counts):
            counts = multihost_utils.process_allgather(counts, tiled=True)
        return np.asarray(counts, np.int64)


class _Operations:
    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return values.astype(dtype)

    def where(self, condition: Any, values: Any, otherwise: float) -> Any:
        return jnp.where(condition, values, otherwise)

    def sort(self, values: Any) -> Any:
        return jnp.sort(values)

    def sum(self, values: Any) -> float:
        return float(values.sum())

    def rank(self, ordered: Any, edges: NDArray[Any]) -> NDArray[np.int64]:
        padded = np.resize(edges, 1024)  # One shape for every grid, so one compile.
        return np.array(jnp.searchsorted(ordered, padded), np.int64)[: len(edges)]

    def take(self, values: Any, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(values[positions]).astype(np.float64)


ADAPTER = JaxAdapter()

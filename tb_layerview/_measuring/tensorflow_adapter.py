"""TensorFlow tensors and variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tb_layerview._core.pieces import Piece, Zeros, working_dtype
from tb_layerview._measuring import device
from tb_layerview._measuring.adapter import Adapter, Held, OnDevice, is_real
from tb_layerview._measuring.kernel import host_piece

_TYPES = (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)


class TensorFlowAdapter(Adapter):
    def owns(self, value: Any) -> bool:
        return isinstance(value, _TYPES)

    def is_real(self, value: Any) -> bool:
        return bool(value.dtype.is_numpy_compatible) and is_real(np.dtype(value.dtype.as_numpy_dtype))

    def parts(self, value: Any) -> Any:
        return tf.stack([tf.math.real(value), tf.math.imag(value)], -1)

    def is_traced(self, value: Any) -> bool:
        if isinstance(value, tf.Variable):
            return not tf.executing_eagerly()
        return any(tf.is_symbolic_tensor(part) for part in tf.nest.flatten(value, expand_composites=True))

    def to_numpy(self, value: Any) -> NDArray[Any]:
        tensor = dense(value)
        if (
            tensor.shape.rank
            and self.on_host(tensor)
            and tensor.dtype in (tf.float32, tf.float64, tf.float16)
        ):
            return np.asarray(memoryview(tensor))  # numpy() would copy
        return np.asarray(tensor.numpy())

    def hold(self, value: Any) -> Held:
        tensor = dense(value)
        return np.asarray(tensor.numpy()) if self.on_host(tensor) else OnDevice(tensor)

    def checksums(self, values: Sequence[Any]) -> list[Hashable]:
        tensors = [
            dense(x.values[0] if isinstance(x, tf.distribute.DistributedValues) else x) for x in values
        ]
        if all(map(self.on_host, tensors)):
            return super().checksums(tensors)
        return [
            total.tobytes()
            for total in tf.stack([tf.nn.l2_loss(tf.cast(x, tf.float32)) for x in tensors]).numpy()
        ]

    def on_host(self, value: Any) -> bool:
        return "CPU" in value.device

    def pieces(self, value: Any) -> list[Piece]:
        if isinstance(value, (tf.IndexedSlices, tf.SparseTensor)):
            stored = summed_rows(value) if isinstance(value, tf.IndexedSlices) else value.values
            total = int(np.prod(value.dense_shape.numpy(), dtype=np.int64))
            return [*self.pieces(stored), Zeros(total - stored.shape.num_elements())]
        if isinstance(value, tf.distribute.DistributedValues):
            value = value.values[0]  # Reading the whole may start a collective that no other worker joins.
        tensor = dense(value)
        size = tensor.shape.num_elements()
        if size <= device.SMALL or self.on_host(tensor):
            return [host_piece(self.to_numpy(tensor))]
        dtype = working_dtype(np.dtype(tensor.dtype.as_numpy_dtype))
        return [device.DevicePiece(tf.reshape(tensor, [-1]), size, dtype, _Operations())]

    def native(self, value: Any) -> Any:
        tensor = dense(value)
        return self.to_numpy(tensor) if self.on_host(tensor) else tensor

    def count_true(self, flags: Any, axes: tuple[int, ...]) -> NDArray[np.int64]:
        return np.asarray(tf.math.count_nonzero(flags, axes), np.int64)


def summed_rows(slices: Any) -> Any:
    """The rows that the dense equivalent of IndexedSlices has, leaving out the zero ones."""
    unique, positions = tf.unique(slices.indices)
    return tf.math.unsorted_segment_sum(slices.values, positions, tf.shape(unique)[0])


def dense(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(value))
    return tf.convert_to_tensor(value)


class _Operations:
    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return tf.cast(values, dtype)

    def where(self, condition: Any, values: Any, otherwise: float) -> Any:
        return tf.where(condition, values, tf.constant(otherwise, values.dtype))

    def sort(self, values: Any) -> Any:
        return tf.sort(values)

    def sum(self, values: Any) -> float:
        return float(tf.reduce_sum(values))

    def rank(self, ordered: Any, edges: NDArray[Any]) -> NDArray[np.int64]:
        return np.array(tf.searchsorted(ordered, edges), np.int64)

    def take(self, values: Any, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(tf.gather(values, positions).numpy(), np.float64)


ADAPTER = TensorFlowAdapter()

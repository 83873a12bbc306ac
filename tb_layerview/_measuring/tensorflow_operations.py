"""TensorFlow's operations for measuring on a device. Integers are int64, as int32 lives on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tb_layerview._core.pieces import working_dtype

_LANES = 256
"""Counters for each bin, so that neighbouring threads of a GPU do not queue for one."""


@dataclass(frozen=True)
class TensorFlowOperations:
    device: str
    xp = tf
    compiles = False

    def run(self, function: Callable[[Any, Any, Any], Any], static: Hashable, arrays: Any) -> Any:
        with tf.device(self.device):
            # A tape that is recording would keep every temporary alive.
            detached = tf.nest.map_structure(lambda x: tf.stop_gradient(x) if tf.is_tensor(x) else x, arrays)
            return function(self, static, detached)

    def after(self, arrays: Any, earlier: Any) -> Any:
        return arrays

    def working_dtype(self, values: Any) -> np.dtype[Any] | None:
        return working_dtype(np.dtype(values.dtype.as_numpy_dtype))

    def put(self, values: Any) -> Any:
        with tf.device(self.device):
            return tf.identity(values)

    def constant(self, make: Callable[..., NDArray[Any]], *arguments: Hashable) -> Any:
        return _constant(self, make, arguments)

    def copy(self, values: Any) -> Any:
        return values  # A tensor never changes.

    def to_numpy(self, values: Any) -> NDArray[Any]:
        return np.asarray(values.numpy())

    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any:
        return tf.cast(values, dtype)

    def min(self, values: Any) -> Any:
        return tf.reduce_min(values, -1, keepdims=True)

    def max(self, values: Any) -> Any:
        return tf.reduce_max(values, -1, keepdims=True)

    def sum(self, values: Any) -> Any:
        return tf.reduce_sum(values, -1, keepdims=True)

    def sort(self, values: Any) -> Any:
        return tf.sort(values)

    def cumsum(self, integers: Any) -> Any:
        return tf.cumsum(integers, -1)

    def integers(self, values: Any) -> Any:
        return tf.cast(values, tf.int64)

    def count(self, flags: Any, axes: Sequence[int] = (-1,)) -> Any:
        return tf.reduce_sum(self.integers(flags), list(axes), keepdims=True)

    def take(self, values: Any, positions: Any) -> Any:
        return tf.gather(values, positions, axis=-1)

    def take_each(self, values: Any, positions: Any) -> Any:
        return tf.gather(values, positions, batch_dims=1)

    def search(self, ordered: Any, edges: Any) -> Any:
        return tf.searchsorted(ordered, edges, out_type=tf.int64)

    def count_below(self, values: Any, edges: Any) -> Any:
        # `bincount` waits, and raises under op determinism.
        (rows, size), slots = values.shape, edges.shape[1] + 1
        bins = tf.searchsorted(edges, values, side="right", out_type=tf.int64)
        bins += tf.range(0, rows * slots, slots, dtype=tf.int64)[:, None]
        counters = bins * _LANES + tf.range(size, dtype=tf.int64) % _LANES
        counts = tf.math.unsorted_segment_sum(tf.ones(values.shape), counters, rows * slots * _LANES)
        return self.cumsum(tf.reduce_sum(self.integers(tf.reshape(counts, (rows, slots, -1))), -1))[:, :-1]


@functools.lru_cache(maxsize=64)
def _constant(
    operations: TensorFlowOperations, make: Callable[..., NDArray[Any]], arguments: tuple[Any, ...]
) -> Any:
    return operations.put(make(*arguments))

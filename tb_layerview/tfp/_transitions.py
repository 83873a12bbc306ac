"""A kernel's transitions, compiled once for blocks of any length up to a capacity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from tb_layerview.tfp._layout import observe

Arrays = list[NDArray[Any]]


def flatten(structure: Any) -> list[Any]:
    return [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(structure, expand_composites=True)]


def pack(structure: Any, leaves: Sequence[Any]) -> Any:
    tensors = [tf.convert_to_tensor(leaf) for leaf in leaves]
    return tf.nest.pack_sequence_as(structure, tensors, expand_composites=True)


class Transitions:
    """Transition i is seeded by i alone, so blocks and resumes leave no mark on the chain.

    A draw is one transition up to the first result, and `1 + between` from then on, as in TFP.
    """

    def __init__(
        self,
        kernel: Any,
        position: tuple[Any, Any],
        trace_fn: Callable[[Any, Any], Any],
        names: Sequence[str] | None,
        *,
        burnin: int,
        between: int,
        capacity: int,
        jit_compile: bool,
    ) -> None:
        """`position` is a state with its kernel results."""
        self.position = position
        self.result = (position[0], trace_fn(*position))
        """The structure of what is returned for a draw."""
        self.layout, observed = observe(*position, names)
        self._kernel, self._trace_fn, self._names = kernel, trace_fn, names
        self._burnin, self._between, self._capacity = burnin, between, capacity
        self._row = [tf.TensorSpec(x.shape, x.dtype) for x in (*flatten(self.result), *observed)]
        self._returned = len(self._row) - len(observed)
        self._compiled = tf.function(self._block, autograph=False, jit_compile=jit_compile)

    def run(
        self, position: list[Any], seed: Sequence[int], first: int, count: int
    ) -> tuple[list[Any], Arrays, Arrays]:
        """The flat position after `count` draws, their flat results, and what `layout` explains."""
        bounds = tf.constant(first), tf.constant(count)
        position, columns = self._compiled(position, tf.constant(seed, tf.int32), *bounds)
        arrays = [column.numpy()[:count] for column in columns]
        return position, arrays[: self._returned], arrays[self._returned :]

    def _block(self, position: list[Any], seed: Any, first: Any, count: Any) -> tuple[list[Any], list[Any]]:
        def transition(index: Any, position: list[Any]) -> tuple[Any, list[Any]]:
            own_seed = tf.random.experimental.stateless_fold_in(seed, index)
            return index + 1, flatten(self._kernel.one_step(*pack(self.position, position), seed=own_seed))

        def transitions_before(draw: Any) -> Any:
            return draw + self._between * tf.maximum(draw - self._burnin - 1, 0)

        def draw(i: Any, position: list[Any], columns: list[Any]) -> tuple[Any, list[Any], list[Any]]:
            if self._between:
                begin, end = transitions_before(first + i), transitions_before(first + i + 1)
                _, position = tf.while_loop(lambda index, _: index < end, transition, (begin, position))
            else:
                _, position = transition(first + i, position)
            state, results = pack(self.position, position)
            row = flatten((state, self._trace_fn(state, results))) + observe(state, results, self._names)[1]
            return i + 1, position, [column.write(i, x) for column, x in zip(columns, row, strict=True)]

        empty = [tf.TensorArray(x.dtype, self._capacity, element_shape=x.shape) for x in self._row]
        _, position, columns = tf.while_loop(lambda i, *_: i < count, draw, (0, position, empty))
        return position, [column.stack() for column in columns]

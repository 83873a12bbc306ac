"""Host calls from TensorFlow graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerview._measuring.tensorflow_adapter import dense

# A function that was traced outside XLA keeps its trace when XLA code calls it later. XLA then
# refuses the host call, and quotes this name.
_NAME = "tb_layerview_cannot_log_under_XLA.Log_outside_it_or_set_jit_compile_False"


class TensorFlowTracer:
    refusal = (
        "Nothing is logged from inside a function compiled with jit_compile=True, since XLA allows no host "
        "calls. Return the values and log them outside the function, or set jit_compile=False."
    )

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def function(self) -> Any:
        return None

    def forbidding_function(self) -> Any:
        if tf.__internal__.get_enclosing_xla_context() is None:
            return None
        graph = tf.compat.v1.get_default_graph()
        while getattr(getattr(graph, "outer_graph", None), "building_function", False):
            graph = graph.outer_graph
        return graph

    def operand(self, value: Any) -> Any:
        return dense(value)

    def reduce(self, tensors: Mapping[str, Any]) -> dict[str, tuple[Any, Callable[[Any], Any]]]:
        return {}

    def call(self, host: Callable[..., None], operands: Sequence[Any]) -> Any:
        if not _on_first_replica():
            return self.skip()

        def run(*values: Any) -> bool:
            host(*values)
            return True

        done = tf.numpy_function(run, list(operands), tf.bool, stateful=True, name=_NAME)
        return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(done)

    def ask(self, host: Callable[..., bool], operands: Sequence[Any]) -> Any:
        answer = tf.numpy_function(
            lambda *values: np.bool_(host(*values)), list(operands), tf.bool, stateful=True, name=_NAME
        )
        return tf.ensure_shape(answer, ())

    def skip(self) -> Any:
        return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.no_op()

    def constant(self, answer: bool) -> Any:
        return tf.constant(answer)


def _on_first_replica() -> bool:
    """Every replica traces the step, and each would log a point of its own."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return True
    return not tf.get_static_value(context.replica_id_in_sync_group)


TRACER = TensorFlowTracer()

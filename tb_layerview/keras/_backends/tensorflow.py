"""Steps on TensorFlow: eager, in `tf.function`, or under XLA."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerview._core.guard import attempt
from tb_layerview._measuring.safe_norms import SHRINK
from tb_layerview._measuring.tensorflow_adapter import summed_rows
from tb_layerview.keras import _internals
from tb_layerview.keras._backends import base, random_streams, replicas
from tb_layerview.keras._backends.summaries import Summaries
from tb_layerview.keras._taps import Applied

_HELD_WHOLE = 4096


class TensorFlow(base.Backend):
    def batches(self, model: Any, mode: str, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        (source,) = arguments
        if mode == "predict":
            return None, list(source)
        found = []
        for _ in range(model.steps_per_execution):
            if hasattr(source, "get_next_as_optional"):
                batch = source.get_next_as_optional()
                found += [batch.get_value()] if batch.has_value() else []
            else:
                found += [batch for _, batch in zip(range(1), source, strict=False)]
        if not found:
            raise StopIteration
        return None, found

    def function(
        self, model: Any, mode: str, original: Any, around: base.Around | None, *, snapshot: bool
    ) -> base.StepFunction:
        overrides: dict[str, Any] = {}
        if around:
            step = _inlined(getattr(model, f"{mode}_step"))
            step = random_streams.apart(step, model, original, snapshot=snapshot)
            if replicas.are_several(model):
                return replicas.function(model, mode, step, around)

            def tapped(data: Any) -> Any:
                region = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
                outputs, aux = around(lambda: step(data), region)
                return {base.OUTPUTS: outputs, base.AUX: aux}

            overrides[f"{mode}_step"] = tapped
        function = base.remade(model, mode, {**overrides, "steps_per_execution": 1}) if around else original

        def run(state: Any, batch: Any) -> tuple[Any, dict[str, Any], Any]:
            if mode != "predict":
                return *base.unbundled(function(iter([batch]))), None
            # Unlike the other two, this function looks its step up when it is traced.
            with _internals.overriding(model, overrides):
                return *base.unbundled(function([batch])), None

        return run

    def over_replicas(self, model: Any, applied: list[Applied], *, full: bool) -> list[Applied]:
        several = replicas.are_several(model)
        return replicas.summed(model.distribute_strategy, applied, full=full) if several else applied

    def is_compiled(self, model: Any) -> bool:
        return not model.run_eagerly

    def compiles_each_shape(self, model: Any) -> bool:
        return not self.host_calls_work(model)

    def host_calls_work(self, model: Any) -> bool:
        return bool(model.run_eagerly or not model.jit_compile)

    def summaries(self, model: Any) -> base.Summaries:
        return Summaries() if self.host_calls_work(model) else base.Summaries()

    def build(self, model: Any, mode: str, batch: Any) -> None:
        if replicas.are_several(model):
            return  # Keras builds such a model before the first batch.
        # Tracing creates the variables and runs nothing. If it fails, so will the real step, and
        # its error is the one to show.
        with attempt() as outcome:
            step = _inlined(getattr(model, f"{mode}_step"))
            tf.function(lambda data: step(data), autograph=False).get_concrete_function(batch)
        if outcome.error and model.run_eagerly:
            with attempt():
                _internals.build_symbolically(model, batch)

    def keep(self, value: Any) -> Any:
        # A read shares the variable's buffer, and an update copies a buffer that is shared.
        return tf.convert_to_tensor(value)

    def reach(self, tensor: Any, region: Any) -> Any:
        parts = tf.nest.flatten(tensor, expand_composites=True)
        return None if any(tf.is_symbolic_tensor(x) and x.graph is not region for x in parts) else tensor

    def relay(self, tensor: Any, region: Any, receive: Callable[[Any], None]) -> None:
        graph = tf.compat.v1.get_default_graph()
        while graph is not region:
            # The trace of a user's own tf.function outlives the step, and must hold nothing of ours.
            if not getattr(graph, "is_control_flow_graph", False):
                return
            graph = graph.outer_graph
        tf.numpy_function(lambda array: receive(array.copy()), [tf.stop_gradient(tensor)], [], stateful=True)

    def dense(self, tensor: Any) -> Any:
        if isinstance(tensor, tf.IndexedSlices):
            return _summed_rows(tensor)
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.flat_values
        return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor

    def watch_state(self, model: Any, optimizers: Collection[Any], state: Any) -> Callable[[], bool]:
        # A graph advances these without waiting for the forward pass, so they are put back.
        counters = {id(v): v for v in (*model.metrics_variables, *map(_internals.batch_counter, optimizers))}
        counts = [] if replicas.are_several(model) else [(v, self.keep(v.value)) for v in counters.values()]
        values = [v.value for v in base.variables_of(model, optimizers) if not (counts and id(v) in counters)]
        before = list(map(_fingerprint, values))

        def unchanged() -> bool:
            same = all(map(_is_same, before, map(_fingerprint, values)))
            for variable, count in counts if same else ():
                variable.assign(count)
            return same

        return unchanged

    def is_on_cpu(self) -> bool:
        return {device.device_type for device in tf.config.list_logical_devices()} == {"CPU"}

    def compiles_each_norm(self, model: Any) -> bool:
        return not self.host_calls_work(model) and not replicas.are_several(model)

    def finite_flag(self, model: Any, tensor: Any) -> Any:
        if not self.host_calls_work(model):
            return super().finite_flag(model, tensor)
        # Without XLA a product would be a temporary as large as the tensor.
        tensor = tf.stop_gradient(tensor)
        return tf.cast(
            tf.minimum(tf.reduce_min(tensor), 0) + tf.maximum(tf.reduce_max(tensor), 0), tf.float32
        )

    def norms(self, model: Any, tensors: Sequence[Any]) -> Any:
        if not self.host_calls_work(model):
            return super().norms(model, tensors)
        wide = [tf.cast(tensor, tf.float32) for tensor in tensors]
        plain = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(x) for x in wide]))

        def rescaled() -> Any:
            shrunk = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(x * SHRINK) for x in wide]))
            return tf.where(tf.math.is_inf(plain), shrunk / SHRINK, plain)

        return tf.cond(tf.reduce_any(tf.math.is_inf(plain)), rescaled, lambda: plain)


def _summed_rows(slices: Any) -> Any:
    """The rows of a sparse gradient, each once, and perhaps rows of zeros. XLA loops over `tf.unique`."""
    if tf.__internal__.get_enclosing_xla_context() is None:
        return summed_rows(slices)
    indices, rows = slices.indices, tf.cast(slices.dense_shape[0], tf.int32)
    used = tf.math.unsorted_segment_sum(tf.ones_like(indices, tf.int32), indices, rows) > 0
    places = tf.cumsum(tf.cast(used, tf.int32), exclusive=True)
    return tf.math.unsorted_segment_sum(
        slices.values, tf.gather(places, indices), tf.minimum(tf.size(indices), rows)
    )


def _fingerprint(variable: Any) -> Any:
    """Holding a large variable's value would make its update copy it."""
    if isinstance(variable, tf.distribute.DistributedValues):
        variable = variable.values[0]
    large = variable.dtype in (tf.float32, tf.float64) and variable.shape.num_elements() > _HELD_WHOLE
    return tf.nn.l2_loss(variable) if large else tf.convert_to_tensor(variable)


def _is_same(before: Any, after: Any) -> bool:
    return bool(np.array_equal(before, after, equal_nan=before.dtype.is_floating))


def _inlined(step: Any) -> Any:
    """A step that is itself a tf.function would keep one trace, tapped or not, for every caller."""
    if not hasattr(step, "python_function"):
        return step
    from tensorflow.python.autograph.core import ag_ctx

    converting = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(step.python_function, converting)


BACKEND = TensorFlow()

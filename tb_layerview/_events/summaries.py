"""Stock summaries, for TensorBoard's own tabs."""

from __future__ import annotations

import time
from collections.abc import Mapping

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from tb_layerview._events import framing


def frame_scalars(values: Mapping[str, float], step: int, wall_time: float | None = None) -> bytes:
    """Scalars as `tf.summary.scalar` writes them."""
    frames = []
    for tag, number in values.items():
        value = summary_pb2.Summary.Value(tag=tag.encode(errors="replace"))
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = types_pb2.DT_FLOAT
        value.tensor.tensor_shape.SetInParent()
        value.tensor.float_val.append(number)
        frames.append(frame_value(value, step, wall_time))
    return b"".join(frames)


def frame_value(value: summary_pb2.Summary.Value, step: int, wall_time: float | None = None) -> bytes:
    event = event_pb2.Event(wall_time=wall_time or time.time(), step=step)
    event.summary.value.append(value)
    return framing.frame(event.SerializeToString())

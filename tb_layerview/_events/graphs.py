"""Graphs in a form that the stock Graphs tab reads. Each has a tag, so a run may hold several."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorboard.compat.proto import config_pb2, graph_pb2, summary_pb2, types_pb2

from tb_layerview._events import summaries


class Operation(NamedTuple):
    name: str
    """Unique in its graph, and made by `node_name`. A "/" nests."""
    type: str
    inputs: tuple[str, ...] = ()
    shape: tuple[int | None, ...] | None = None


def node_name(path: str) -> str:
    """The tab takes ":" for the number of an output, and a leading "^" for a control edge."""
    return re.sub(r"[:^\ud800-\udfff]", "_", path)


def graph_def(operations: Sequence[Operation]) -> bytes:
    graph = graph_pb2.GraphDef()
    for operation in operations:
        node = graph.node.add(name=operation.name, op=operation.type, input=operation.inputs)
        if operation.shape is not None:
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in operation.shape:
                shape.dim.add(size=-1 if size is None else size)
    return bytes(graph.SerializeToString())


def frame(tag: str, serialized_graph_def: bytes) -> bytes:
    """What the tab calls an op graph, as `tf.summary.trace_export` writes it.

    Keras's JSON would not do: the tab opens such a "conceptual graph" on an error message.
    """
    run = config_pb2.RunMetadata()
    run.function_graphs.add().pre_optimization_graph.ParseFromString(serialized_graph_def)
    value = summary_pb2.Summary.Value(tag=tag.encode(errors="replace"))
    value.metadata.plugin_data.plugin_name = "graph_run_metadata_graph"
    value.metadata.plugin_data.content = b"1"
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(run.SerializeToString())
    return summaries.frame_value(value, 0)

"""Reads what was written for the stock tabs, with TensorBoard's own loader."""

import io

import numpy as np
from google.protobuf import text_format
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.compat.proto import config_pb2
from tensorboard.plugins.projector import ProjectorConfig


def summaries(directory):
    """{tag: {step: the tensor's strings}}."""
    events = plugin_event_accumulator.EventAccumulator(str(directory)).Reload()
    return {
        tag: {event.step: list(event.tensor_proto.string_val) for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
    }


def images(directory, tag, step=0):
    files = summaries(directory)[tag][step][2:]
    return np.stack([np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]).astype(int)


def op_graph(directory, tag):
    run = config_pb2.RunMetadata.FromString(summaries(directory)[tag][0][0])
    return {node.name: node for node in run.function_graphs[0].pre_optimization_graph.node}


def embeddings(log_dir):
    """The config's entries, each with the text of its labels."""
    directory = log_dir / "projector"
    config = text_format.Parse((directory / "projector_config.pbtxt").read_text(), ProjectorConfig())
    return [
        (e, e.metadata_path and (directory / e.metadata_path).read_text("utf-8")) for e in config.embeddings
    ]

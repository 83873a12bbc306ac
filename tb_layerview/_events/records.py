"""Our records as TensorBoard events: a uint8 tensor, tagged with its stream and page."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from tb_layerview._events import framing, metadata


class Record(NamedTuple):
    stream: str
    data: bytes


class Stored(NamedTuple):
    """A record as found in a file. `number` counts the stream's records from 0, across pages."""

    tag: str
    number: int
    data: bytes
    content: bytes
    """The plugin's part of the summary metadata."""


class Pager:
    """Numbers a segment's records and frames them.

    The event's step is the record's number, never the training step: loaders erase or reorder
    data when a step goes back, and a hole in the numbers shows that a record was lost.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = defaultdict(int)
        self._bytes: dict[str, int] = defaultdict(int)

    def frame(self, record: Record) -> bytes:
        stream, data = record
        tag = metadata.tag_of(stream, self._bytes[stream] // metadata.PAGE_BYTES)
        number = self._numbers[stream]
        self._numbers[stream] += 1
        # The floor bounds the records of a page as well as its bytes.
        self._bytes[stream] += max(len(data), 1024)
        return _frame(tag, number, data, _CONTENT)


_CONTENT = metadata.plugin_content()


def frame_label(tag: str, text: str) -> bytes:
    return _frame(tag, 0, b"\0", metadata.label_content(tag, text))


def frame_file_version() -> bytes:
    event = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
    return framing.frame(event.SerializeToString())


def parse(data: bytes) -> Stored | None:
    """The record in an event, or None if the event is not one of ours."""
    try:
        event = event_pb2.Event.FromString(data)
    except DecodeError:
        return None
    for value in event.summary.value:
        plugin = value.metadata.plugin_data
        if plugin.plugin_name == metadata.PLUGIN_NAME:
            return Stored(value.tag, event.step, value.tensor.tensor_content, plugin.content)
    return None


def _frame(tag: str, number: int, data: bytes, content: bytes) -> bytes:
    event = event_pb2.Event(wall_time=time.time(), step=number)
    value = event.summary.value.add(tag=tag)
    # Every event carries the metadata, so that losing a tag's first does not lose the tag.
    value.metadata.plugin_data.plugin_name = metadata.PLUGIN_NAME
    value.metadata.plugin_data.content = content
    value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    value.tensor.dtype = types_pb2.DT_UINT8
    value.tensor.tensor_shape.dim.add(size=len(data))
    value.tensor.tensor_content = data
    return framing.frame(event.SerializeToString())

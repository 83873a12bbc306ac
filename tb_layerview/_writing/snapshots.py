"""A snapshot on its way to the writer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from tb_layerview._core.histogram import Histogram
from tb_layerview._events import metadata, shards, statistics
from tb_layerview._writing.sink import Sink

_HISTOGRAM_BYTES = 8_000


@dataclass(frozen=True, eq=False)
class Snapshot:
    table: int
    step: int
    wall_time: float
    histograms: Mapping[int, Histogram]
    """By the number of their series."""

    @property
    def nbytes(self) -> int:
        return _HISTOGRAM_BYTES * len(self.histograms)

    def write(self, sink: Sink) -> None:
        numbers = sorted(self.histograms)
        for stream, group in itertools.groupby(numbers, metadata.shard_stream):
            members = list(group)
            sink.record(stream, shards.encode(self.table, members, [self.histograms[n] for n in members]))
        # The table comes last: a reader that has it has the shards too.
        rows = [self.histograms[number].statistics for number in numbers]
        sink.record(
            metadata.STATISTICS, statistics.encode(self.table, self.step, self.wall_time, numbers, rows)
        )

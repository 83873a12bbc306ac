"""Gathers draws that come one at a time into records of a useful size."""

from __future__ import annotations

import threading
import time
from collections import defaultdict

from tb_layerview._core import draws
from tb_layerview._core.draws import DrawKey, Draws
from tb_layerview._events import draws as draw_records
from tb_layerview._events import metadata
from tb_layerview._writing.sink import Sink
from tb_layerview._writing.writer import Rank, Submit

PARCEL_BYTES = 2**19
_BLOCK_BYTES = 500
_OPEN_SECONDS = 5.0
"""A parcel that a full queue has dropped must not take draws for ever."""


class _Parcel:
    """Waits in the writer's queue, and takes more draws until its turn comes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[DrawKey, list[Draws]] = defaultdict(list)
        self._room = PARCEL_BYTES
        self._closes = time.monotonic() + _OPEN_SECONDS

    def add(self, key: DrawKey, block: Draws) -> bool:
        with self._lock:
            if self._room <= 0 or (self._blocks and time.monotonic() > self._closes):
                return False
            self._blocks[key].append(block)
            self._room -= block.values.nbytes + block.steps.nbytes + _BLOCK_BYTES
            return True

    def write(self, sink: Sink) -> None:
        with self._lock:
            self._room = 0
            blocks, self._blocks = self._blocks, {}
        joined = {key: draws.concatenate(parts) for key, parts in blocks.items()}
        sink.record(metadata.DRAWS, draw_records.encode(joined))


class Outbox:
    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._parcel: _Parcel | None = None

    def put(self, key: DrawKey, block: Draws) -> None:
        """`block` holds at most about PARCEL_BYTES, and must not be changed afterwards."""
        if self._parcel is None or not self._parcel.add(key, block):
            self._parcel = _Parcel()
            self._parcel.add(key, block)
            self._submit(self._parcel.write, PARCEL_BYTES, Rank.SCALAR)

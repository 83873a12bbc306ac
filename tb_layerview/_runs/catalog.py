"""The runs of a logdir, each read when it is asked for and followed from then on."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from tb_layerview._core.errors import unknown_name
from tb_layerview._runs import layout
from tb_layerview._runs.cache import Cache
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.segment import Page, Segment
from tb_layerview._runs.source import Source

RUN_CACHE_BYTES = 1024 * 2**20
SHARD_CACHE_BYTES = 256 * 2**20


@dataclass
class _Followed:
    segments: dict[str, Segment] = field(default_factory=dict)
    log: RunLog | None = None


class Catalog:
    """Safe to use from several threads. `source` may be replaced by another on the same logdir."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._followed: Cache[_Followed] = Cache(RUN_CACHE_BYTES)
        self._pages: Cache[Page] = Cache(SHARD_CACHE_BYTES)
        self._lock = threading.Lock()

    def places(self) -> dict[str, layout.Place]:
        return layout.find_runs(self.source.directories())

    def names(self) -> list[str]:
        """Reads no records."""
        return list(self.places())

    def log(self, name: str, places: dict[str, layout.Place] | None = None) -> RunLog:
        """The run as it is now; the same object as before if nothing was written since."""
        places = places or self.places()
        if name not in places:
            raise unknown_name("run", name, places)
        directories = places[name].directories
        with self._lock:
            run = self._followed.get(directories[0]) or _Followed()
            run.segments = {d: run.segments.get(d) or Segment(d, self._pages) for d in directories}
            parts = tuple(segment.refresh(self.source) for segment in run.segments.values())
            if run.log is None or (run.log.name, run.log.parts) != (name, parts):
                run.log = RunLog(name, parts)
            # A log holds its parts' data once more, joined and sorted.
            self._followed.put(directories[0], run, 2 * sum(part.nbytes for part in parts))
            return run.log

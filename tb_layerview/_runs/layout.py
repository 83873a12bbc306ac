"""Which directories of a logdir make up which runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tb_layerview._core import paths
from tb_layerview._events import metadata
from tb_layerview._events.metadata import SegmentName


@dataclass(frozen=True)
class Place:
    """Where one run lies."""

    log_dir: str
    directories: tuple[str, ...]
    """Its segments, oldest first."""


def segment_name(directory: str) -> SegmentName | None:
    parent, _, name = directory.rpartition("/")
    return SegmentName.parse(name) if parent.rpartition("/")[2] in (metadata.DIRECTORY, "") else None


def log_dir_of(segment: str) -> str:
    return paths.parent(paths.parent(segment)) or "."


def find_runs(directories: Iterable[str]) -> dict[str, Place]:
    """Our runs by name. Those that share a `log_dir` are numbered, oldest first."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for segment, directory in sorted((s, d) for d in directories if (s := segment_name(d))):
        found[log_dir_of(directory)][segment.run].append(directory)
    runs: dict[str, Place] = {}
    taken = set(found)
    for log_dir in sorted(found, key=paths.natural_key):
        for i, segments in enumerate(found[log_dir].values()):
            name = paths.unique(log_dir, taken) if i else log_dir
            taken.add(name)
            runs[name] = Place(log_dir, tuple(segments))
    return runs

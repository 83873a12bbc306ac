"""Which directories of a logdir make up which runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tb_layerview._core import paths
from tb_layerview._events import metadata
from tb_layerview._events.metadata import SegmentName
from tb_layerview._runs.stock.tags import Member, member_key

_FOLDED = ("train", "validation")
_FOLDED_BESIDE_TRAIN = ("val", "valid", "eval", "test")


@dataclass(frozen=True)
class Place:
    """Where one run lies."""

    log_dir: str
    directories: tuple[str, ...]
    """Its segments, oldest first."""
    stock_splits: tuple[str, ...] = ()
    """For a stock log, the split that each of the directories holds; "" for `log_dir` itself."""
    members: tuple[Member, ...] = ()
    """For a stock log, the directories that `add_scalars` made."""


def segment_name(directory: str) -> SegmentName | None:
    """Segments lie in the logdir itself where that is a run's `layerview` directory."""
    parent, _, name = directory.rpartition("/")
    return SegmentName.parse(name) if parent.rpartition("/")[2] in (metadata.DIRECTORY, "") else None


def find_runs(directories: Iterable[str]) -> dict[str, Place]:
    """Our runs by name. Those that share a `log_dir` are numbered, oldest first."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for segment, directory in sorted((s, d) for d in directories if (s := segment_name(d))):
        found[paths.parent(paths.parent(directory)) or "."][segment.run].append(directory)
    runs: dict[str, Place] = {}
    taken = set(found)
    for log_dir in sorted(found, key=paths.natural_key):
        for i, segments in enumerate(found[log_dir].values()):
            name = paths.unique(log_dir, taken) if i else log_dir
            taken.add(name)
            runs[name] = Place(log_dir, tuple(segments))
    return runs


def unclaimed(directories: Iterable[str], suffixes: Mapping[str, str]) -> list[str]:
    """Leaves out the stock directories of our runs. `suffixes` is as `Source.claimed_suffixes`."""
    claimed = set(suffixes)
    for segment in filter(segment_name, suffixes):
        parent = paths.parent(paths.parent(segment))
        claimed.update(paths.join(parent, split + suffixes[segment]) for split in metadata.CLAIMED_SPLITS)
    return [directory for directory in directories if directory not in claimed]


def possible_members(directories: Collection[str]) -> list[str]:
    """Those that lie below another, with a name that `add_scalars` may have made."""
    present = set(directories)
    return [d for d in directories if any("_" in below for _, below in _writers_of(d, present))]


def _writers_of(directory: str, present: Collection[str]) -> list[tuple[str, str]]:
    """The directories above this one, nearest first, each with the rest of the path."""
    above = [(path, directory[len(path) + 1 :]) for path in paths.lineage(paths.parent(directory))]
    return [pair for pair in [*above, (".", directory)] if pair[0] in present and pair[0] != directory]


def find_stock_logs(
    directories: Collection[str], taken: Collection[str], sole: Mapping[str, str]
) -> dict[str, Place]:
    """Stock logs by name, with the directories of their splits and of `add_scalars` folded in.

    `sole` has the tag of each directory that holds a single scalar.
    """
    present = set(directories)
    writers: dict[str, tuple[str, str]] = {}
    for directory, tag in sorted(sole.items(), key=lambda item: paths.natural_key(item[0])):
        for writer, below in _writers_of(directory, present):
            if writer not in writers and (key := member_key(below, tag)):
                writers.setdefault(directory, (writer, key))
    present.difference_update(writers)
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    for directory in sorted(present):
        parent, _, name = directory.rpartition("/")
        if name in _FOLDED or (name in _FOLDED_BESIDE_TRAIN and paths.join(parent, "train") in present):
            splits[parent or "."][directory] = name
        else:
            splits[directory][directory] = ""
    runs: dict[str, Place] = {}
    for log_dir in sorted(splits, key=paths.natural_key):
        name = paths.unique(f"{log_dir} (stock)", {*taken, *splits, *runs}) if log_dir in taken else log_dir
        split_of = splits[log_dir]
        members = tuple(Member(d, split_of[w], key) for d, (w, key) in writers.items() if w in split_of)
        runs[name] = Place(log_dir, tuple(split_of), tuple(split_of.values()), members)
    return runs

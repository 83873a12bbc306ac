"""A logdir read straight from its files, with no TensorBoard server."""

from __future__ import annotations

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tb_layerview._core.marks import Note
from tb_layerview._events import metadata, records
from tb_layerview._events.files import is_event_file
from tb_layerview._events.scanning import Scan
from tb_layerview._events.storage import Location
from tb_layerview._runs import layout
from tb_layerview._runs.stock.files import StockFiles


class _Place(NamedTuple):
    file: Location
    offset: int
    length: int


@dataclass
class _Index:
    # Shards and statistics are most of a log, and are wanted once or never, so only their places are kept.
    entries: dict[str, dict[int, bytes | _Place]] = field(default_factory=lambda: defaultdict(dict))
    notes: list[Note] = field(default_factory=list)
    suffix: str | None = None


class FileSource:
    """Each directory is scanned once, when it is first needed."""

    def __init__(self, root: Location, below: str = ".", *, histograms: bool = True) -> None:
        """Only the directories under `below` are listed. Without `histograms`, ours are passed over."""
        self.root = root
        self._histograms = histograms
        self.files: dict[str, list[str]] = {}
        self._indexes: dict[str, _Index] = {}
        self.unreadable: dict[str, str] = {}
        """Why each directory under `below` cannot be listed."""
        for directory, names in (root / below).walk(self.unreadable):
            if found := list(filter(is_event_file, names)):
                self.files[posixpath.normpath(f"{below}/{directory}")] = found
        for directory, cause in self.unreadable.items():
            if layout.segment_name(name := posixpath.normpath(f"{below}/{directory}")):
                self.files[name] = []
                self._indexes[name] = _Index(notes=[Note(f"{name} cannot be read: {cause}.")])
        self.stock = StockFiles(root, self.files)

    def directories(self) -> list[str]:
        return list(self.files)

    def tags(self, directory: str) -> dict[str, int]:
        return {tag: max(entries) for tag, entries in self._index(directory).entries.items()}

    def read(self, directory: str, after: Mapping[str, int]) -> dict[str, list[tuple[int, bytes]]]:
        entries = self._index(directory).entries
        return {
            tag: [(n, _load(entry)) for n, entry in sorted(entries.get(tag, {}).items()) if n > last]
            for tag, last in after.items()
        }

    def damage(self, directory: str) -> list[Note]:
        return self._index(directory).notes

    def claimed_suffixes(self) -> dict[str, str]:
        segments = [d for d in self.files if metadata.SegmentName.parse(d.rpartition("/")[2])]
        return {d: suffix for d in segments if (suffix := self._index(d).suffix) is not None}

    def _index(self, directory: str) -> _Index:
        if directory not in self._indexes:
            index = _Index()
            for name in self.files.get(directory, ()):
                _scan(self.root / directory / name, index, self._histograms)
            self._indexes[directory] = index
        return self._indexes[directory]


def _scan(location: Location, index: _Index, histograms: bool) -> None:
    for item in (scan := Scan(location)):
        record = records.parse(item.data)
        if record is None:
            continue
        if record.tag == metadata.CLAIM_TAG:
            index.suffix = metadata.label_in(record.tag, record.content)
        stream = metadata.stream_of(record.tag)
        if not (metadata.is_shard(stream) or stream == metadata.STATISTICS):
            index.entries[record.tag][record.number] = record.data
        elif histograms:
            place = _Place(location, item.offset, len(item.data))
            index.entries[record.tag][record.number] = place if location.appendable else record.data
    if scan.fault:
        index.notes.append(Note(f"{location.name} {scan.fault}."))


def _load(entry: bytes | _Place) -> bytes:
    """A record that has gone since the scan reads as empty, which its decoder reports."""
    if isinstance(entry, bytes):
        return entry
    with contextlib.suppress(OSError), entry.file.open() as file:
        file.seek(entry.offset)
        if record := records.parse(file.read(entry.length)):
            return record.data
    return b""

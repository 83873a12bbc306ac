"""The files of one segment and of its stock directories, as the writer's thread sees them."""

from __future__ import annotations

from collections.abc import Callable

from tb_layerview._events import metadata, records
from tb_layerview._events.bookmarks import Bookkeeper
from tb_layerview._events.files import EventFile
from tb_layerview._events.records import Record
from tb_layerview._events.storage import Location


class Sink:
    """Collects data in memory until `push` gets it to the storage."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self.progress: Callable[[], None] = lambda: None
        """Called whenever data comes in or goes out, so that long work is told from a hung disk."""
        self._pager = records.Pager()
        self._manifests: list[Record] = []
        self._labels: dict[str, bytes] = {}
        self._keeper: Bookkeeper | None = Bookkeeper()
        self._segment = EventFile(directory, self._preamble, self._bookmark)
        self._directories: dict[Location, EventFile] = {}
        self._files: dict[Location, bytes] = {}

    def record(self, stream: str, data: bytes) -> None:
        record = Record(stream, data)
        self._segment.pending += self._pager.frame(record)
        if stream == metadata.MANIFEST:
            # All other records lean on these, so no single damaged one may be missed.
            self._segment.pending += self._pager.frame(record)
            self._manifests.append(record)
        if self._keeper:
            self._keeper.take(stream, data)
        self.progress()

    def label(self, tag: str, text: str) -> None:
        """Writes one of the empty records whose metadata says something of the run."""
        self._labels[tag] = records.frame_label(tag, text)
        self._segment.pending += self._labels[tag]
        if self._keeper and tag == metadata.CLAIM_TAG:
            self._keeper.claim(text)

    def events(self, directory: Location, frames: bytes) -> None:
        """Adds stock events to a directory that stock tabs read."""
        if directory not in self._directories:
            self._directories[directory] = EventFile(directory)
        self._directories[directory].pending += frames
        self.progress()

    def file(self, location: Location, data: bytes) -> None:
        """Files are written in the order of their latest content, and before stock events."""
        self._files.pop(location, None)
        self._files[location] = data
        self.progress()

    @property
    def appends(self) -> bool:
        """False where each push makes new files."""
        return self._segment.appends

    def push(self) -> None:
        """Raises OSError, and keeps what it could not write."""
        self._segment.push(self.progress)
        if self._segment.appended:
            self._keeper = None  # One file is quick to read whole, so it needs no bookmarks.
        for location in list(self._files):
            location.write(self._files[location])
            del self._files[location]
            self.progress()
        for file in self._directories.values():
            file.push(self.progress)

    def move(self, directory: Location) -> None:
        """Renames the segment's directory. Raises OSError."""
        self.push()
        self.directory.move(directory)
        self.directory = directory
        self._segment = EventFile(directory, self._preamble, self._bookmark)

    def found_deleted(self) -> bool:
        """Whether the directory had to be made anew since this was last asked."""
        vanished, self._segment.vanished = self._segment.vanished, False
        return vanished

    def _bookmark(self) -> bytes:
        return self._pager.frame(Record(metadata.BOOKMARKS, self._keeper.encode())) if self._keeper else b""

    def _preamble(self) -> bytes:
        return b"".join([*self._labels.values(), *map(self._pager.frame, self._manifests)])

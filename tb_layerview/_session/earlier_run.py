"""A run that is already in `log_dir`, as far as a resume needs to know it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tb_layerview._core.errors import FormatError
from tb_layerview._core.limits import MAX_STEP
from tb_layerview._events import bookmarks, files, metadata, origins, records
from tb_layerview._events.bookmarks import Anchor, Bookmark
from tb_layerview._events.metadata import SegmentName
from tb_layerview._events.scanning import Scan
from tb_layerview._events.storage import Location
from tb_layerview._writing import heartbeat, writer

_LOOKS = 6
"""How often a directory is listed while waiting for its writer's next data."""


class Course(NamedTuple):
    """How far a run has come, with its resumes resolved."""

    last_step: int
    closed: bool
    anchors: list[Anchor]
    abridged: bool
    steps_lost: int
    """How many steps a killed writer may have run in the seconds that it did not write."""


class _Stored:
    """One segment, as it was when it was first listed."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self.names = directory.files()
        self._events = [directory / name for name in self.names if files.is_event_file(name)]
        # A writer that has only just begun has made its directory, and no file yet.
        written = files.written_at(self._events[-1] if self._events else directory)
        self.stamp = (len(self._events), max(written, heartbeat.latest(directory, self.names)))
        """Changes with every write, and every heartbeat."""

    @cached_property
    def _stored(self) -> tuple[Bookmark, list[Anchor]] | None:
        # A file that was appended to has no bookmark, and may be very long.
        if len(self._events) > 1:
            found = [r for item in Scan(self._events[-1]) if (r := records.parse(item.data))]
            for record in found[-1:]:
                if metadata.stream_of(record.tag) == metadata.BOOKMARKS:
                    with contextlib.suppress(FormatError):
                        return bookmarks.decode(record.data)
        return None

    @cached_property
    def whole(self) -> tuple[Bookmark, list[Anchor]]:
        keeper = bookmarks.Bookkeeper()
        for item in (item for file in self._events for item in Scan(file)):
            if (record := records.parse(item.data)) and record.tag == metadata.CLAIM_TAG:
                keeper.claim(metadata.label_in(record.tag, record.content))
            elif record:
                with contextlib.suppress(FormatError):
                    keeper.take(metadata.stream_of(record.tag), record.data)
        return keeper.bookmark, keeper.anchors

    @property
    def brief(self) -> tuple[Bookmark, list[Anchor]]:
        return self._stored or self.whole

    @property
    def silence(self) -> float:
        """The most seconds between two writes of a writer that is at work."""
        appended = self.directory.appendable and not self._stored
        return (writer.LOCAL if appended else writer.REMOTE).silence


class EarlierRun:
    """Its records are read only if they are needed: where there are bookmarks, one file of each segment."""

    def __init__(self, log_dir: Location, segments: list[SegmentName]) -> None:
        self.segments = segments
        self._directories = [log_dir / metadata.DIRECTORY / str(segment) for segment in segments]

    @cached_property
    def _stored(self) -> list[_Stored]:
        return [_Stored(directory) for directory in self._directories]

    @property
    def course(self) -> Course:
        return self._course([segment.brief for segment in self._stored])

    def find(self, step_in: Callable[[Course], int | None]) -> int | None:
        """Reads the whole run only if its latest anchors have no answer."""
        step = step_in(course := self.course)
        if step is None and course.abridged:
            return step_in(self._course([segment.whole for segment in self._stored]))
        return step

    @property
    def suffix(self) -> str | None:
        return self._stored[0].brief[0].suffix

    def origins(self, tell: Callable[[str], None]) -> dict[str, NDArray[Any]]:
        found = (origins.read(segment.directory, segment.names, tell) for segment in self._stored)
        return {path: sample for samples in found for path, sample in samples.items()}

    def is_live(self) -> bool:
        """Waits out the silence that a writer at work may keep. One write may be a stopped writer's last."""
        for _ in range(2):
            newest = self._stored[-1]
            # Another machine's clock may be ahead of ours.
            left = newest.silence - max(time.time() - newest.stamp[1], 0)
            if left <= 0 or newest.brief[0].closed:
                return False
            deadline = time.monotonic() + left
            while self._stored[-1].stamp == newest.stamp:
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                time.sleep(min(left, newest.silence / _LOOKS))
                if (now := _Stored(newest.directory)).stamp != newest.stamp:
                    self._stored[-1] = now
        return not self._stored[-1].brief[0].closed

    def _course(self, segments: list[tuple[Bookmark, list[Anchor]]]) -> Course:
        anchors: list[Anchor] = []
        last_step, cut, abridged = 0, MAX_STEP, False
        for index, (bookmark, own) in reversed(list(enumerate(segments))):
            start = bookmark.start if index else None
            last_step = max(last_step, min(max(bookmark.last_step, start or 0), cut))
            if not abridged:
                anchors[:0] = [mark for mark in own if mark.step <= cut]
            abridged |= bookmark.abridged
            cut = cut if start is None else min(cut, start)
        closed = segments[-1][0].closed
        pace = next((b.seconds_a_step for b, _ in segments[::-1] if b.seconds_a_step is not None), 0.0)
        lost = 0 if closed else int(self._stored[-1].silence / max(1e-4, pace)) + 1
        return Course(last_step, closed, anchors, abridged, lost)

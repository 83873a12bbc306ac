"""Event files being written: appended to on a local disk, uploaded in parts elsewhere."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable

from tb_layerview._events import records
from tb_layerview._events.storage import Location

SUFFIX = ".layerview"
_WRITE_BYTES = 2**20
_serial = itertools.count()


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.startswith(".")


class EventFile:
    """The event data of one directory. What a failed `push` leaves is kept for the next.

    No descriptor stays open, so a forked child or a forgotten recorder holds nothing.
    """

    def __init__(self, directory: Location, preamble: Callable[[], bytes] = bytes) -> None:
        """`preamble` gives what a file must start with again if the directory was deleted."""
        self.directory = directory
        self.pending = bytearray()
        self.vanished = False
        """Set when the directory was found deleted; for the owner to reset."""
        self._preamble = preamble
        self._file: Location | None = None
        self._written = 0
        """How much of `pending` is on the disk; it is dropped in whole records only."""

    def push(self, progress: Callable[[], None]) -> None:
        """Writes what is pending, calling `progress` after each piece. Raises OSError."""
        if not self.pending:
            return
        if self.directory.appendable:
            self._append(progress)
        else:
            if self._file is None:
                self._file = self._new_file()
            self._file.write(records.frame_file_version() + self.pending)
            self._file = None
            progress()
        self.pending.clear()
        self._written = 0

    def _append(self, progress: Callable[[], None]) -> None:
        descriptor = self._open()
        try:
            while self._written < len(self.pending):
                piece = self.pending[self._written : self._written + _WRITE_BYTES]
                self._written += os.write(descriptor, piece)
                progress()
        finally:
            os.close(descriptor)

    def _open(self) -> int:
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        if self._file is not None:
            try:
                return os.open(self._file.path, flags)
            except FileNotFoundError:
                self._file, self._written, self.vanished = None, 0, True
                self.pending += self._preamble()
        self.directory.make_directory()
        file = self._new_file()
        descriptor = os.open(file.path, flags | os.O_CREAT | os.O_EXCL, 0o666)
        self._file = file
        self.pending[:0] = records.frame_file_version()
        return descriptor

    def _new_file(self) -> Location:
        # Loaders read a directory's files in the order of their names.
        seconds, fraction = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{fraction:09d}.{os.getpid()}.{next(_serial)}{SUFFIX}"
        return self.directory / name

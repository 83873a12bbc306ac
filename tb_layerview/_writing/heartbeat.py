"""Shows that a writer is alive while its training logs nothing, so that no other job takes its run over."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Container

from tb_layerview._events import files
from tb_layerview._events.storage import Location

_ALIVE = "alive"
"""In an object store, which cannot touch a file. It holds the time."""


def start(method: Callable[[], float | None], seconds: float, closed: threading.Event) -> None:
    """Calls `method`, which is held weakly, for as long as it gives the seconds until its next call."""
    weak = weakref.WeakMethod(method)

    def work(pause: float | None = seconds) -> None:
        while pause is not None and not closed.wait(pause):
            pause = (weak() or (lambda: None))()

    # Python 3.12 starts no thread once the interpreter is shutting down.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=work, name="tb-layerview heartbeat", daemon=True).start()


def beat(directory: Location) -> None:
    with contextlib.suppress(OSError):  # The writer reports a storage that fails.
        if not directory.appendable:
            (directory / _ALIVE).write(repr(time.time()).encode())
        elif names := list(filter(files.is_event_file, directory.files())):
            os.utime((directory / names[-1]).path)


def latest(directory: Location, names: Container[str]) -> float:
    """Of a segment with these files, where their own times do not tell."""
    return float((directory / _ALIVE).read()) if _ALIVE in names else 0.0

"""Closes what is still open when the process ends, so that nothing is lost without `close`."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from typing import Protocol


class Closable(Protocol):
    def flush(self) -> None: ...
    def close(self) -> None: ...


_open: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
_hooked_pid: int | None = None


def close_at_exit(item: Closable) -> None:
    """Holds `item` weakly. Later items are closed first."""
    global _hooked_pid
    _open[id(item)] = item
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        atexit.register(_close_all)
        # Remote drivers look up host names on a thread pool, and pools stop before atexit's turn.
        with contextlib.suppress(AttributeError, RuntimeError):
            importlib.import_module("concurrent.futures.thread")  # Later hooks run first.
            threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
        if multiprocessing.parent_process() is not None:
            # A child of multiprocessing ends without running atexit's functions.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _flush_all() -> None:
    for item in list(_open.values()):
        item.flush()


def _close_all() -> None:
    for item in reversed(list(_open.values())):
        item.close()

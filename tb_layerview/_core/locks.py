"""A lock that a forked data-loader worker can take, whichever thread held it at the fork."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Re-entrant."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __enter__(self) -> None:
        if self._pid != os.getpid():
            self._lock, self._pid = threading.RLock(), os.getpid()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

"""Work that the caller waits for anyway, spread over a few threads. It should release the GIL."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The caller works too, so it never waits for a thread to start on a busy machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    others = min(cores, _MOST_THREADS, len(items)) - 1
    if others < 1:
        return [function(item) for item in items]
    waiting, results = list(reversed(range(len(items)))), {}

    def work() -> None:
        while True:
            try:
                i = waiting.pop()
            except IndexError:
                return
            results[i] = function(items[i])

    with concurrent.futures.ThreadPoolExecutor(others) as pool:
        futures = []
        with contextlib.suppress(RuntimeError):  # Pools refuse work once the main thread has ended.
            for _ in range(others):
                futures.append(pool.submit(work))
        try:
            work()
        finally:
            waiting.clear()
    for future in futures:
        future.result()
    return [results[i] for i in range(len(items))]

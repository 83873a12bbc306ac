"""Work that the caller waits for anyway, spread over a few threads. NumPy's loops release the GIL."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    try:
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            results = pool.map(function, items)
    except RuntimeError:  # Pools refuse work once the main thread has ended.
        results = map(function, items)
    return list(results)

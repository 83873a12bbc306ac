"""A cache with a bound in bytes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class Cache(Generic[V]):
    """Evicts what was used longest ago, but always keeps the newest entry."""

    def __init__(self, limit: int) -> None:
        self._entries: LRUCache[Hashable, tuple[V, int]] = LRUCache(limit, lambda entry: min(entry[1], limit))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        with self._lock:
            self._entries[key] = value, size

    def get_or_make(self, key: Hashable, make: Callable[[], V], size_of: Callable[[V], int]) -> V:
        if (value := self.get(key)) is None:
            self.put(key, value := make(), size_of(value))
        return value

"""Handles items that are alike together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def in_groups(items: Sequence[T], key: Callable[[T], K], do: Callable[[K, list[T]], Iterable[R]]) -> list[R]:
    """`do` gives a result for each item of a group. They come back in the order of `items`."""
    found: dict[int, R] = {}
    for shared, places in grouped(range(len(items)), lambda i: key(items[i])).items():
        found.update(zip(places, do(shared, [items[i] for i in places]), strict=True))
    return [found[i] for i in range(len(items))]

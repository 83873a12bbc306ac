"""Taps on functions that the whole process shares. A search may fit several models at once, in threads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]

_lock = threading.Lock()
_tapped: dict[tuple[object, str], tuple[Function, dict[int, Function]]] = {}
"""For each owner and name, the function itself and each thread's tap."""


@contextlib.contextmanager
def in_this_thread(owner: object, name: str, tap_of: Callable[[Function], Function]) -> Iterator[None]:
    """Other threads' calls pass by. The function is put back when the last thread leaves."""
    thread = threading.get_ident()
    with _lock:
        original, taps = _tapped.setdefault((owner, name), (getattr(owner, name), {}))
        if not taps:
            setattr(owner, name, _by_thread(original, taps))
        outer = taps.get(thread, original)
        taps[thread] = _as_it_is(tap_of(outer))
    try:
        yield
    finally:
        with _lock:
            taps[thread] = outer
            if outer is original:
                del taps[thread]
            if not taps:
                setattr(owner, name, _tapped.pop((owner, name))[0])


def _by_thread(original: Function, taps: dict[int, Function]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return taps.get(threading.get_ident(), original)(*args, **kwargs)

    return _as_it_is(call)


def _as_it_is(function: Function) -> Function:
    vars(function)["autograph_info__"] = None  # AutoGraph does not convert such a function.
    return function

"""Puts taps on the user's objects for one thread. Any other finds each method doing what it did."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tb_layerview._core.locks import ProcessLock

Function = Callable[..., Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.taps: Mapping[str, Function] = {}


_thread = _Thread()
_lock = ProcessLock()
_users = Counter[str]()
"""How many steps need each switch. Two threads' models may share a layer."""


class Tap(NamedTuple):
    key: str
    target: Any
    name: str
    own: Function | None
    """What the object itself had under the name."""
    switch: Function
    tap: Function

    @classmethod
    def on(cls, target: Any, name: str, tap: Function) -> Tap:
        """A call of the method becomes `tap(method, *args, **kwargs)`."""
        key = f"{id(target)}.{name}"
        with _lock:
            own, method = vars(target).get(name), getattr(target, name)
            if _users[key]:
                own, method = method.layerview_under

        def switch(*args: Any, **kwargs: Any) -> Any:
            taps = _thread.taps
            return taps[key](method, *args, **kwargs) if key in taps else method(*args, **kwargs)

        # AutoGraph leaves a function with this attribute as it is.
        vars(switch).update(getattr(method, "__dict__", {}), autograph_info__=None)
        vars(switch).update(__wrapped__=method, layerview_under=(own, method))
        return cls(key, target, name, own, switch, tap)


def in_this_thread() -> Mapping[str, Function]:
    return _thread.taps


@contextlib.contextmanager
def hearing(taps: Mapping[str, Function]) -> Iterator[None]:
    """Also for a thread that runs a part of another's step."""
    outer, _thread.taps = _thread.taps, taps
    try:
        yield
    finally:
        _thread.taps = outer


@contextlib.contextmanager
def placed(taps: list[Tap]) -> Iterator[None]:
    with _lock:
        for i, tap in enumerate(taps):
            if not _users[tap.key] and vars(tap.target).get(tap.name) is not tap.own:
                tap = taps[i] = Tap.on(tap.target, tap.name, tap.tap)  # The user has replaced the method.
            _users[tap.key] += 1
            vars(tap.target)[tap.name] = tap.switch
    try:
        with hearing({**_thread.taps, **{tap.key: tap.tap for tap in taps}}):
            yield
    finally:
        with _lock:
            for tap in taps:
                _users[tap.key] -= 1
                if not _users[tap.key]:
                    del _users[tap.key], vars(tap.target)[tap.name]
                    vars(tap.target).update({tap.name: tap.own} if tap.own else {})

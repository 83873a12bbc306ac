"""The framework's call, such as `fit`, that a callback's hook is part of.

Keras and the Hugging Face Trainer call no hook when training raises, so only the stack can tell that it has
ended.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from tb_layerview._runs import reading

_unfinished: dict[Caller, Callable[[], None]] = {}


def close_abandoned() -> None:
    """What an exception left open ends at the next call or read, and at the latest at exit."""
    for caller in [each for each in list(_unfinished) if not each.is_running()]:
        caller.abandon()


reading.before_reading.append(close_abandoned)


class Caller:
    def __init__(self, package: str, functions: Collection[str]) -> None:
        """The innermost call of one of the package's functions."""
        self._thread = threading.get_ident()
        frame: FrameType | None = sys._getframe(1)
        while frame and not (
            frame.f_code.co_name in functions
            and frame.f_globals.get("__name__", "").startswith(f"{package}.")
        ):
            frame = frame.f_back
        self._frame = frame

    def is_running(self) -> bool:
        """Always true for hooks that a loop of the user's own calls."""
        if self._frame is None:
            return True
        here = threading.get_ident() == self._thread
        frame = sys._getframe(1) if here else sys._current_frames().get(self._thread)
        while frame and frame is not self._frame:
            frame = frame.f_back
        return frame is not None

    def variable(self, name: str) -> Any:
        """One of the call's arguments, which the framework does not pass on to callbacks."""
        variables = self._frame.f_locals if self._frame else {}
        value = variables.get(name)
        if isinstance(variables, dict):
            # Before Python 3.13 this is a copy that the frame keeps, and with it the first epoch's iterator.
            variables.clear()
        return value

    def if_abandoned(self, close: Callable[[], None]) -> None:
        """Has `close` called once the call is found to have ended without `finish`."""
        _unfinished[self] = close

    def finish(self) -> None:
        _unfinished.pop(self, None)

    def abandon(self) -> None:
        if close := _unfinished.pop(self, None):
            close()

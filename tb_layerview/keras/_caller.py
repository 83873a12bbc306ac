"""The call of `fit`, `evaluate` or `predict` that a hook is part of.

Keras calls no hook when one of them raises, so only the stack can tell that it has ended.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any


class Caller:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        frame: FrameType | None = sys._getframe(1)
        while frame and not (
            frame.f_code.co_name in ("fit", "evaluate", "predict")
            and frame.f_globals.get("__name__", "").startswith("keras.")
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
        """One of the call's arguments, which Keras does not pass on to callbacks."""
        variables = self._frame.f_locals if self._frame else {}
        value = variables.get(name)
        if isinstance(variables, dict):
            # Before Python 3.13 this is a copy that the frame keeps, and with it the first epoch's iterator.
            variables.clear()
        return value

"""The one place that keeps faults out of the user's training loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from tb_layerview._core import messages
from tb_layerview._core.errors import LayerViewWarning

_MOST_TOPICS = 100


def cause_of(error: BaseException) -> str:
    """An exception in one short line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}".rstrip(": .")


class Outcome:
    """A block that keeps its fault. It is entered many times a step, so it is no generator."""

    error: Exception | None = None

    def __init__(self, tell: Callable[[Exception], None] | None = None) -> None:
        self._tell = tell

    def __enter__(self) -> Outcome:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, LayerViewWarning):
            return False
        self.error = error
        if self._tell:
            self._tell(error)
        return True


def attempt() -> Outcome:
    """Hands a fault to the caller, which must deal with it. Our own warnings pass as errors."""
    return Outcome()


class Guard:
    """Warns once for each topic, and makes a note of it on the run."""

    def __init__(self, note: Callable[[str, str | None], None]) -> None:
        self._note = note
        self._topics: set[str] = set()
        self._waiting: deque[str] = deque()
        self.background: threading.Thread | None = None
        """The writer's thread. Its warnings wait for the user's, where filters apply."""

    def __call__(self, failure: str, path: str | None = None) -> Outcome:
        """`failure` says what is lost if the block raises, as in "Cannot read the weights"."""

        def tell(error: Exception) -> None:
            reason = f"{failure}{f' of {path}' if path else ''} ({cause_of(error)})."
            if self.warn(reason, topic=failure):
                self._note(reason, path)

        return Outcome(tell)

    def warn(self, message: str, topic: str | None = None) -> bool:
        """Whether this was the first time. Makes no note."""
        topic = topic or message
        if topic in self._topics or len(self._topics) >= _MOST_TOPICS:
            return False
        self._topics.add(topic)
        self._waiting.append(message)
        self.deliver()
        return True

    def deliver(self) -> None:
        while self._waiting and threading.current_thread() is not self.background:
            messages.warn(self._waiting.popleft(), stacklevel=4)

"""The stack of active sessions: one for the process, the newest on top."""

from __future__ import annotations

from collections.abc import Callable

from tb_layerview._core.locks import ProcessLock
from tb_layerview._session.session import Session

_stack: tuple[tuple[Session, Callable[[], bool]], ...] = ()
_lock = ProcessLock()


def current() -> Session | None:
    return next((session for session, running in reversed(_stack) if not session.closed and running()), None)


def push(session: Session, is_running: Callable[[], bool] = lambda: True) -> None:
    """`is_running` is for a loop that may raise without closing its session."""
    global _stack
    with _lock:
        others = (entry for entry in _stack if entry[0] is not session and not entry[0].closed)
        _stack = (*others, (session, is_running))


def remove(session: Session) -> None:
    global _stack
    with _lock:
        _stack = tuple(entry for entry in _stack if entry[0] is not session)

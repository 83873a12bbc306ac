"""The stack of active recordings: one for the process, the newest on top."""

from __future__ import annotations

from tb_layerview._record.locks import ProcessLock
from tb_layerview._record.recording import Recording

_stack: tuple[Recording, ...] = ()
_lock = ProcessLock()


def current() -> Recording | None:
    return next((r for r in reversed(_stack) if not r.closed and not r.is_abandoned()), None)


def push(recording: Recording) -> None:
    global _stack
    with _lock:
        _stack = (*(r for r in _stack if r is not recording and not r.closed), recording)


def remove(recording: Recording) -> None:
    global _stack
    with _lock:
        _stack = tuple(r for r in _stack if r is not recording)

"""Notices a loop that logs batch after batch without ever advancing the step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tb_layerview._session.session import Session

# Under gradient accumulation a step is logged to many times before it first advances.
_REPEATS_WHILE_RUNNING, _REPEATS_AT_THE_END = 256, 10


def count(session: Session, names: Iterable[str], step: int) -> None:
    """Takes each call that logs a training batch."""
    session.extension(_Repeats, lambda: _Repeats(session, step)).add(names, step)


class _Repeats:
    def __init__(self, session: Session, first: int) -> None:
        self._notes, self._first = session.notes, first
        self._repeats: Counter[str] | None = Counter()
        """None once a second step has been seen."""
        session.before_close.append(lambda: self._check(_REPEATS_AT_THE_END))

    def add(self, names: Iterable[str], step: int) -> None:
        if step != self._first:
            self._repeats = None
        elif self._repeats is not None:
            self._repeats.update(iter(names))
            self._check(_REPEATS_WHILE_RUNNING)

    def _check(self, limit: int) -> None:
        if self._repeats and max(self._repeats.values()) >= limit:
            ((name, times),), self._repeats = self._repeats.most_common(1), None
            self._notes.warn(
                f"{name!r} was logged {times} times, all at step {self._first:,}. Pass step=, set the "
                "recorder's step, or give watch the optimizer, whose updates count the steps."
            )

"""What the reader of a run should know about its recording. Each thing is said once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tb_layerview._core import marks
from tb_layerview._core.guard import Guard
from tb_layerview._core.locks import ProcessLock


class Notes:
    def __init__(self, write: Callable[[marks.Mark], None], step: Callable[[], int]) -> None:
        self.guard = Guard(self.add)
        self._write = write
        self._step = step
        self._said: set[marks.Mark] = set()
        self._lock = ProcessLock()

    def add(self, reason: str, path: str | None = None) -> None:
        """Without a warning."""
        if self._is_new(marks.Note(reason, path)):
            self._write(marks.Note(reason, path, self._step()))

    def warn(self, reason: str, topic: str | None = None) -> None:
        """A warning and a note, once for each topic."""
        if self.guard.warn(reason, topic):
            self.add(reason)

    def missing(
        self, kinds: Iterable[str], reason: str, path: str | None = None, *, warn: bool = True
    ) -> None:
        """Says why these kinds are not recorded, on the run and (with `warn`) in a warning."""
        fresh = [kind for kind in kinds if self._is_new(marks.Missing(kind, reason, path))]
        for kind in fresh:
            self._write(marks.Missing(kind, reason, path, self._step()))
        if fresh and warn:
            where = f" for {path}" if path else ""
            self.guard.warn(f"{' and '.join(fresh).capitalize()} are not recorded{where}: {reason}", reason)

    def label(self, name: str, text: str) -> None:
        """Says what a scalar's values really are."""
        if self._is_new(marks.Label(name, text)):
            self._write(marks.Label(name, text))

    def _is_new(self, mark: marks.Mark) -> bool:
        with self._lock:
            known = len(self._said)
            self._said.add(mark)
            return len(self._said) > known

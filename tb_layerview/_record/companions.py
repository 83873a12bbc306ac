"""The standard directories beside a run, such as `train`, which TensorBoard's own tabs read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Protocol

from tb_layerview._events.files import is_event_file
from tb_layerview._events.storage import Location
from tb_layerview._record.writer import Job, Rank

_STOCK_SPLITS = ("train", "validation")


class Submit(Protocol):
    def __call__(
        self, job: Job, size: int = 0, rank: Rank = Rank.ESSENTIAL, *, urgent: bool = False
    ) -> None: ...


def event_files(log_dir: Location, suffix: str = "") -> set[str]:
    """The event files in `train` and `validation`, by their paths below `log_dir`."""
    names = [split + suffix for split in _STOCK_SPLITS]
    return {f"{name}/{file}" for name in names for file in (log_dir / name).files() if is_event_file(file)}


class Companions:
    def __init__(self, log_dir: Location, suffix: str | None, submit: Submit) -> None:
        """`suffix` is that of the run being continued. A new run takes the first that is free."""
        self._log_dir = log_dir
        self._suffix = suffix
        self._submit = submit
        self._claimed = False

    def claim(self, suffix: str | None = None) -> str:
        """Marks the directories as this run's, so that they never show as a run of their own."""
        if suffix is not None:
            self._suffix, self._claimed = suffix, False
        if self._suffix is None:
            suffixes = itertools.chain([""], (f" ({n})" for n in itertools.count(2)))
            self._suffix = next(s for s in suffixes if not event_files(self._log_dir, s))
        chosen = self._suffix
        if not self._claimed:
            self._claimed = True
            self._submit(lambda sink: sink.claim(chosen))
        return chosen

    def directory(self, split: str) -> Location:
        # A split is the user's text, and must stay one harmless directory name.
        name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|(?<=tf)(?=events)|(?<=^layerview)$', "_", split)
        return self._log_dir / (name[:100] + self.claim())

    def events(
        self, split: str, frames: Callable[[], bytes], size: int = 1024, rank: Rank = Rank.SCALAR
    ) -> None:
        """`frames` makes framed standard events, on the writer's thread."""
        directory = self.directory(split)
        self._submit(lambda sink: sink.events(directory, frames()), size, rank)

"""The directories beside a run, such as `train`, which TensorBoard's own tabs read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

from tb_layerview._events import metadata, records
from tb_layerview._events.files import SUFFIX, is_event_file
from tb_layerview._events.storage import Location
from tb_layerview._session.session import Session
from tb_layerview._writing.writer import Rank, Submit

_STOCK_SPLITS = ("train", "validation")


def event_files(log_dir: Location, suffix: str = "") -> set[str]:
    """The event files in `train` and `validation`, by their paths below `log_dir`."""
    names = [split + suffix for split in _STOCK_SPLITS]
    return {f"{name}/{file}" for name in names for file in (log_dir / name).files() if is_event_file(file)}


def _suffixes_in_use(log_dir: Location) -> set[str]:
    """A run may have written to other splits alone, such as images to `test`."""
    names = [n for n in log_dir.directories() if any(file.endswith(SUFFIX) for file in (log_dir / n).files())]
    return {match[0] if (match := re.search(r" \(\d+\)$", name)) else "" for name in names}


def stock_directories_of(session: Session) -> StockDirectories:
    return session.extension(
        StockDirectories,
        lambda: StockDirectories(session.log_dir, session.start.suffix, session.writer.submit),
    )


class StockDirectories:
    def __init__(self, log_dir: Location, suffix: str | None, submit: Submit) -> None:
        """`suffix` is that of the run being continued. A new run takes the first that is free."""
        self._log_dir = log_dir
        self._suffix = suffix
        self._submit = submit
        self._claimed = False
        self._marked: set[Location] = set()
        self._apart: dict[str, str] = {}

    def claim(self, suffix: str | None = None) -> str:
        """Marks the directories as this run's, so that they never show as a run of their own."""
        if suffix is not None:
            self._suffix, self._claimed = suffix, False
        if self._suffix is None:
            suffixes = itertools.chain([""], (f" ({n})" for n in itertools.count(2)))
            used = _suffixes_in_use(self._log_dir)
            self._suffix = next(s for s in suffixes if s not in used and not event_files(self._log_dir, s))
        chosen = self._suffix
        if not self._claimed:
            self._claimed = True
            self._submit(lambda sink: sink.label(metadata.CLAIM_TAG, chosen))
        return chosen

    def directory(self, split: str) -> Location:
        return self._log_dir / metadata.split_directory(split, self.claim())

    def apart(self, split: str) -> str:
        """`split`, or a name beside it if another writer has its directory.

        Of two growing files in one directory, TensorBoard's Python loader abandons the older.
        """
        if split not in self._apart:
            files = filter(is_event_file, self.directory(split).files())
            self._apart[split] = split if all(f.endswith(SUFFIX) for f in files) else split + metadata.ASIDE
        return self._apart[split]

    def events(
        self, split: str, frames: Callable[[], bytes], size: int = 1024, rank: Rank = Rank.SCALAR
    ) -> None:
        """`frames` makes framed stock events, on the writer's thread."""
        directory = self.directory(split)
        if split not in metadata.CLAIMED_SPLITS and directory not in self._marked:
            self._marked.add(directory)
            mark = records.frame_label(metadata.CLAIM_TAG, self.claim())
            self._submit(lambda sink: sink.events(directory, mark))
        self._submit(lambda sink: sink.events(directory, frames()), size, rank)

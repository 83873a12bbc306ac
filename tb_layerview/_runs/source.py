"""What runs are read from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from tb_layerview._core.marks import Note
from tb_layerview._runs.stock.source import StockSource


class Source(Protocol):
    """A logdir. Directories are named relative to it, with "/", and "." is the logdir itself."""

    @property
    def stock(self) -> StockSource:
        """What other writers have left in the same logdir."""

    def directories(self) -> list[str]:
        """Those that hold event files."""

    def tags(self, directory: str) -> dict[str, int]:
        """Our tags in a directory, each with the number of its last record."""

    def read(self, directory: str, after: Mapping[str, int]) -> dict[str, list[tuple[int, bytes]]]:
        """For each tag, its records with a number above the given one, in order."""

    def damage(self, directory: str) -> list[Note]:
        """What is known to be wrong with a directory's files. A refresh asks this first."""

    def claimed_suffixes(self) -> dict[str, str]:
        """For each segment that writes stock summaries, the suffix of their directories.

        A directory that is no segment is listed if it says itself that it belongs to a run.
        """

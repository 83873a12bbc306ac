"""What the stock callback would write for TensorBoard's own tabs, the user's `tf.summary` calls included."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tb_layerview._events import summaries
from tb_layerview._events.storage import Location, locate
from tb_layerview._media.stock_directories import StockDirectories
from tb_layerview._writing import points
from tb_layerview._writing.writer import Rank


class StockSummaries:
    """Writes nothing where a stock callback does, and claims that one's directories for the run."""

    def __init__(
        self, directories: StockDirectories, log_dir: Location, callbacks: Any, every: int | None
    ) -> None:
        self._directories, self._every, self._batches = directories, every, 0
        self.is_left_to_stock = any(
            isinstance(callback, keras.callbacks.TensorBoard) and _same(callback.log_dir, log_dir)
            for callback in getattr(callbacks, "callbacks", ())
        )
        if self.is_left_to_stock:
            directories.claim("")

    def epoch(self, split: str, values: Mapping[str, Any], epoch: int) -> None:
        if values and not self.is_left_to_stock:
            flat = {f"epoch_{n}": x for name, value in values.items() for n, x in points.expand(name, value)}
            self._directories.events(split, lambda: summaries.frame_scalars(flat, epoch))

    def step_of_summaries(self, split: str, done: int) -> int | None:
        """Of the next batch's, if they are written. As with the stock callback, by "epoch" none are."""
        training = split == "train"
        self._batches += not training
        count = done + 1 if training else self._batches
        return done + training if self._every and count % self._every == 0 else None

    def pass_on(self, split: str, frames: bytes) -> None:
        if frames:
            self._directories.events(
                self._directories.apart(split), lambda: frames, len(frames), Rank.SNAPSHOT
            )


def _same(theirs: str, ours: Location) -> bool:
    return (
        "://" not in theirs and locate(theirs) == ours if ours.appendable else theirs.rstrip("/") == str(ours)
    )

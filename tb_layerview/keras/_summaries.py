"""Passes the user's own `tf.summary` calls on to the run's standard directories."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tb_layerview._record.recording import Recording
from tb_layerview._record.writer import Rank
from tb_layerview.keras._backends.base import Summaries


class Relay:
    def __init__(self, recording: Recording, every: int | None) -> None:
        """`every` is `update_freq`. As with the stock callback, "epoch" writes none."""
        self._recording = recording
        self._every = every
        self._batches = 0

    @contextlib.contextmanager
    def batch(self, summaries: Summaries, split: str) -> Iterator[None]:
        recording, training = self._recording, split == "train"
        self._batches += not training
        step = recording.step + training
        wanted = self._every and (step if training else self._batches) % self._every == 0
        summaries.step = step if wanted else None
        try:
            yield
        finally:
            summaries.step = None
        with recording.guard("Cannot write the step's own summaries"):
            if frames := summaries.take():
                companions = recording.companions
                companions.events(companions.apart(split), lambda: frames, len(frames), Rank.SNAPSHOT)

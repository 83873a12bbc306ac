"""Passes the user's own `tf.summary` calls on to the run's stock directories."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tb_layerview._media.stock_directories import stock_directories_of
from tb_layerview._session.session import Session
from tb_layerview._writing.writer import Rank
from tb_layerview.keras._backends.base import Summaries


class UserSummaries:
    def __init__(self, session: Session, every: int | None) -> None:
        """`every` is `update_freq`. As with the stock callback, "epoch" writes none."""
        self._session = session
        self._every = every
        self._batches = 0

    @contextlib.contextmanager
    def batch(self, summaries: Summaries, split: str) -> Iterator[None]:
        session, training = self._session, split == "train"
        self._batches += not training
        step = session.step + training
        wanted = self._every and (step if training else self._batches) % self._every == 0
        summaries.step = step if wanted else None
        try:
            yield
        finally:
            summaries.step = None
        with session.guard("Cannot write the step's own summaries"):
            if frames := summaries.take():
                directories = stock_directories_of(session)
                directories.events(directories.apart(split), lambda: frames, len(frames), Rank.SNAPSHOT)

"""A run's scalars as stock summaries, for TensorBoard's own tabs."""

from __future__ import annotations

from collections import Counter

from tb_layerview._events import summaries
from tb_layerview._media.stock_directories import stock_directories_of
from tb_layerview._session.session import Session
from tb_layerview._writing import points

_EVERY_VALUE = 1_000
_SECONDS = 1.0


def mirror_scalars(session: Session) -> None:
    if session.writer.writes:
        session.scalars.mirror = _Mirror(session).add


class _Mirror:
    """All epoch values, and of each name's batch values the first thousand and then one a second."""

    def __init__(self, session: Session) -> None:
        self._directories, self._guard = stock_directories_of(session), session.guard
        self._counts: Counter[tuple[str, str]] = Counter()
        self._times: dict[tuple[str, str], float] = {}

    def add(self, row: points.Row) -> None:
        if row.view == "batch":
            values = {
                name: x for name, x in row.values.items() if self._is_due((row.split, name), row.wall_time)
            }
        else:
            values = {f"{row.view}_{name}": x for name, x in row.values.items()}

        def frames() -> bytes:
            flat = dict(pair for name, value in values.items() for pair in points.expand(name, value))
            return summaries.frame_scalars(flat, row.step, row.wall_time)

        if values:
            with self._guard("Cannot write the scalars for TensorBoard's own tabs"):
                self._directories.events(row.split, frames, row._replace(values=values).nbytes)

    def _is_due(self, key: tuple[str, str], now: float) -> bool:
        if self._counts[key] >= _EVERY_VALUE and now - self._times[key] < _SECONDS:
            return False
        self._counts[key] += 1
        self._times[key] = now
        return True

"""What the stock callback would write for TensorBoard's own tabs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tb_layerview._events import summaries
from tb_layerview._events.storage import locate
from tb_layerview._media.stock_directories import stock_directories_of
from tb_layerview._recorder.caller import Caller
from tb_layerview._session.session import Session
from tb_layerview._writing import points
from tb_layerview.keras._graph import write_graph


class StockSummaries:
    """Writes nothing where a stock callback does, and claims that one's directories for the run."""

    def __init__(self, session: Session, caller: Caller) -> None:
        self._session = session
        self._left_to_stock = any(
            isinstance(callback, keras.callbacks.TensorBoard) and _same(callback.log_dir, session)
            for callback in getattr(caller.variable("callbacks"), "callbacks", ())
        )
        if self._left_to_stock:
            stock_directories_of(session).claim("")

    def epoch(self, split: str, values: Mapping[str, Any], epoch: int) -> None:
        if values and not self._left_to_stock:
            flat = {f"epoch_{n}": x for name, value in values.items() for n, x in points.expand(name, value)}
            stock_directories_of(self._session).events(split, lambda: summaries.frame_scalars(flat, epoch))

    def graph(self, model: Any) -> None:
        if not self._left_to_stock:
            write_graph(self._session, model)


def _same(log_dir: str, session: Session) -> bool:
    if session.log_dir.appendable:
        return "://" not in log_dir and locate(log_dir) == session.log_dir
    return log_dir.rstrip("/") == str(session.log_dir)

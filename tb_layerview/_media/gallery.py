"""Writes one run's images, embeddings and graphs. Encoding happens on the writer's thread."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import paths, pictures
from tb_layerview._core.locks import ProcessLock
from tb_layerview._events import graphs, images, projector
from tb_layerview._measuring.dispatch import adapter_of, unwrap
from tb_layerview._media.stock_directories import StockDirectories, stock_directories_of
from tb_layerview._session.session import Session
from tb_layerview._writing.sink import Sink
from tb_layerview._writing.writer import Rank, Submit

# A running TensorBoard looks for embeddings only when a directory of events appears.
_PROJECTOR_SPLIT = "projector"


def gallery_of(session: Session) -> Gallery:
    def make() -> Gallery:
        gallery = Gallery(directories, session.writer.submit, session.notes.warn)
        session.before_close.append(gallery.close)
        return gallery

    directories = stock_directories_of(session)
    return session.extension(Gallery, make)


class Gallery:
    def __init__(
        self, directories: StockDirectories, submit: Submit, complain: Callable[[str, str], None]
    ) -> None:
        """`complain` takes a message and its topic."""
        self._directories = directories
        self._submit = submit
        self._complain = complain
        self._lock = ProcessLock()
        self._graphs: dict[str, tuple[str, bytes]] = {}
        self._catalogue: projector.Catalogue | None = None
        self._embedded: list[int] = []

    def images(self, named: Mapping[str, Sequence[NDArray[np.uint8]]], step: int, split: str) -> None:
        for name, batch in named.items():
            frames = functools.partial(images.frame, name, batch, step)
            self._events(split, frames, sum(image.nbytes for image in batch), Rank.SNAPSHOT)

    def weight(self, path: str, value: Any, step: int, split: str) -> None:
        array = adapter_of(value := unwrap(value)).to_numpy(value)
        if not array.size:
            return
        sheet = pictures.sheet_of(array, path)

        def frames() -> bytes:
            return images.frame_weight(path, pictures.picture_of(sheet), step)

        self._events(split, frames, sheet.nbytes, Rank.SNAPSHOT)

    def embedding(self, embedding: projector.Embedding, step: int, split: str = "train") -> None:
        if not np.isfinite(embedding.vectors).all():
            self._complain(
                f"The embedding {embedding.name!r} holds NaN or Inf at step {step:,}, which the Projector "
                "cannot draw. It is left out while it does.",
                f"embedding {embedding.name}",
            )
            return
        directory = self._directories.directory(_PROJECTOR_SPLIT)

        def write(sink: Sink) -> None:
            self._catalogue = self._catalogue or projector.Catalogue(
                directory, lambda m: self._complain(m, m)
            )
            for name, data in self._catalogue.add(embedding, step, split).items():
                sink.file(directory / name, data)

        size = embedding.vectors.nbytes + sum(image.nbytes for image in embedding.thumbnails or ())
        self._submit(write, size, Rank.SNAPSHOT)
        self._directories.events(_PROJECTOR_SPLIT, bytes)
        self._embedded.append(step)

    def close(self) -> None:
        """A new directory makes a TensorBoard that ran meanwhile read the later embeddings."""
        if len(self._embedded) > 1:
            self._directories.events(f"{_PROJECTOR_SPLIT} until step {self._embedded[-1]}", bytes)

    def graph(self, name: str, data: bytes) -> None:
        """`data` is a GraphDef. The same graph is written once. Another of that name gets " (2)"."""
        identity = name, hashlib.sha256(data).digest()
        with self._lock:
            if identity in self._graphs.values():
                return
            tag = paths.unique(name, self._graphs)
            self._graphs[tag] = identity
        self._events("train", lambda: graphs.frame(tag, data), len(data), Rank.ESSENTIAL)

    def _events(self, split: str, frames: Callable[[], bytes], size: int, rank: Rank) -> None:
        self._directories.events(self._directories.apart(split), frames, size, rank)

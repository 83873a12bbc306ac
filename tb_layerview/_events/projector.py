"""The files that the stock Projector tab reads. None of them needs TensorFlow."""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf import text_format
from numpy.typing import NDArray
from tensorboard.plugins.projector import projector_config_pb2

from tb_layerview._events import images
from tb_layerview._events.storage import Location

CONFIG = "projector_config.pbtxt"
MAX_SPRITE_SIDE = 8192

_BREAKING = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff]*")


class Embedding(NamedTuple):
    name: str
    vectors: NDArray[np.float32]
    labels: Mapping[str, Sequence[str]] | None
    """Columns by name."""
    thumbnails: Sequence[NDArray[np.uint8]] | None


class Catalogue:
    """One directory's configuration. What an earlier segment listed there is kept."""

    def __init__(self, directory: Location, tell: Callable[[str], None]) -> None:
        self._config = projector_config_pb2.ProjectorConfig()
        try:
            with contextlib.suppress(FileNotFoundError):
                text_format.Parse((directory / CONFIG).read().decode(), self._config)
        except (text_format.ParseError, UnicodeDecodeError):
            tell(f"{CONFIG} was damaged, so the Projector may no longer list the earlier embeddings.")

    def add(self, embedding: Embedding, step: int, split: str) -> dict[str, bytes]:
        """The files to write, by name and in order: the configuration comes last."""
        own, when = _escaped(embedding.name), "step " if split == "train" else f"{_escaped(split)}, step "
        family, name = f"{own} ({when}", f"{own} ({when}{step})"
        stem = hashlib.sha256(name.encode()).hexdigest()[:16]
        entry = projector_config_pb2.EmbeddingInfo(
            tensor_name=name, tensor_shape=embedding.vectors.shape, tensor_path=f"vectors-{stem}.tsv"
        )
        # The tab reads raw floats only if they happen not to be valid UTF-8, so they are text.
        text = io.BytesIO()
        np.savetxt(text, embedding.vectors, "%.9g", "\t")
        files = {entry.tensor_path: text.getvalue()}
        if embedding.labels:
            table = _table(embedding.labels)
            entry.metadata_path = f"labels-{hashlib.sha256(table).hexdigest()[:16]}.tsv"
            files[entry.metadata_path] = table
        if embedding.thumbnails:
            side, sprite = _sprite(embedding.thumbnails)
            entry.sprite.image_path = f"sprite-{hashlib.sha256(sprite).hexdigest()[:16]}.png"
            entry.sprite.single_image_dim.extend([side, side])
            files[entry.sprite.image_path] = sprite
        # The tab opens on the name that sorts first, which the second space sees to. A page shows only one.
        latest = f"{own}  (latest: {when}"
        older = [
            e
            for e in self._config.embeddings
            if e.tensor_name != name and not e.tensor_name.startswith(latest)
        ]
        self._config = projector_config_pb2.ProjectorConfig(embeddings=[entry, *older])
        if any(other.tensor_name.startswith(family) for other in older):
            self._config.embeddings.append(entry)
            self._config.embeddings[-1].tensor_name = f"{latest}{step})"
        return {**files, CONFIG: text_format.MessageToString(self._config, as_utf8=False).encode()}


def _table(columns: Mapping[str, Sequence[str]]) -> bytes:
    """The tab knows no quoting, skips blank lines, and wants a header only over several columns."""
    rows = [tuple(columns)] if len(columns) > 1 else []
    rows += zip(*columns.values(), strict=True)
    lines = []
    for row in rows:
        cells = [_escaped(cell) for cell in row]
        if _BLANK.fullmatch("".join(cells)):
            cells[0] = "␣" * len(cells[0]) or "(empty)"
        lines.append("\t".join(cells) + "\n")
    return "".join(lines).encode()


def _escaped(text: str) -> str:
    return _BREAKING.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _sprite(thumbnails: Sequence[NDArray[np.uint8]]) -> tuple[int, bytes]:
    """Square cells in a square, by rows. A thumbnail shrinks as needed and keeps its proportions."""
    from PIL import Image

    across = math.isqrt(len(thumbnails) - 1) + 1
    side = min(max(max(pixels.shape[:2]) for pixels in thumbnails), MAX_SPRITE_SIDE // across)
    sheet = Image.new("RGBA", (across * side, across * side))
    for i, pixels in enumerate(thumbnails):
        cell = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        cell.thumbnail((side, side))
        row, column = divmod(i, across)
        sheet.paste(cell, (column * side + (side - cell.width) // 2, row * side + (side - cell.height) // 2))
    return side, images.png(np.asarray(sheet))

"""Checks the arguments of `log_embeddings`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tb_layerview._core import limits
from tb_layerview._core.errors import ArgumentError, ArgumentTypeError
from tb_layerview._events.projector import Embedding
from tb_layerview._measuring.dispatch import adapter_for, unwrap
from tb_layerview._media import pixels
from tb_layerview._media.arrays import host_array

_VECTORS = "an array [points, dimensions] of real numbers"
_LABELS = "one label a point, or a mapping of such columns by name"


def embedding_of(name: object, vectors: Any, labels: Any, images: Any) -> Embedding:
    """A copy, safe from later changes."""
    name = limits.check_name(name, "An embedding's name")
    array = host_array(vectors, f"The embedding {name!r}", _VECTORS)
    if array.ndim != 2 or not array.size:
        raise ArgumentTypeError(f"The embedding {name!r} has shape {array.shape}; it must be {_VECTORS}.")
    columns = None if labels is None else _columns(labels, f"The labels of {name!r}")
    thumbnails = None if images is None else pixels.images_of(images, f"A thumbnail of {name!r}", len(array))
    named = columns or {}
    counts = {"labels" if len(named) == 1 else f"labels in {c!r}": len(named[c]) for c in named}
    for what, count in {**counts, "images": len(array if thumbnails is None else thumbnails)}.items():
        if count != len(array):
            raise ArgumentError(f"The embedding {name!r} has {len(array):,} vectors and {count:,} {what}.")
    with np.errstate(over="ignore"):
        return Embedding(name, array.astype(np.float32), columns, thumbnails)


def _columns(labels: Any, what: str) -> dict[str, list[str]]:
    if isinstance(labels, Mapping) or hasattr(labels, "columns"):
        return {str(column): _texts(values, what) for column, values in labels.items()}
    return {"label": _texts(labels, what)}


def _texts(values: Any, what: str) -> list[str]:
    values = _plain(values)
    if isinstance(values, (str, bytes, set, frozenset)) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{what} are a {type(values).__name__}; they must be {_LABELS}.")
    texts = []
    for value in map(_plain, values):
        if isinstance(value, (list, tuple)):
            if len(value) != 1:
                raise ArgumentTypeError(f"{what} have {len(value)} entries a point; they must be {_LABELS}.")
            (value,) = value
        texts.append(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    return texts


def _plain(value: Any) -> Any:
    adapter = adapter_for(value := unwrap(value))
    if adapter is None or isinstance(value, (str, bytes, int, float, np.floating)):
        return value
    array = adapter.to_numpy(value)
    # NumPy prints a float32 as it was typed, and Python does not.
    return (array.astype(str) if array.dtype.kind == "f" else array).tolist()

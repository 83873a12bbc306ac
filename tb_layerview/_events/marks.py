"""Mark records: one mark each, under the name of its type."""

from __future__ import annotations

from tb_layerview._core import marks
from tb_layerview._core.errors import FormatError
from tb_layerview._events import payload, typed

# These names are stored, so they must outlive any renaming of the classes.
_TYPES: dict[str, type[marks.Mark]] = {
    "note": marks.Note,
    "missing": marks.Missing,
    "gap": marks.Gap,
    "epoch-start": marks.EpochStart,
    "epoch-end": marks.EpochEnd,
    "iterations": marks.Iterations,
    "non-finite": marks.NonFinite,
    "skipped": marks.Skipped,
    "spike": marks.Spike,
    "label": marks.Label,
    "cost": marks.Cost,
    "closed": marks.Closed,
}
_NAMES = {cls: name for name, cls in _TYPES.items()}


def encode(mark: marks.Mark) -> bytes:
    return payload.pack({"type": _NAMES[type(mark)], **typed.to_json(mark)})


def decode(data: bytes) -> marks.Mark:
    header = payload.unpack(data).header
    with payload.decoding():
        if header["type"] not in _TYPES:
            raise FormatError("it is of a type that this release does not know; upgrade tb-layerview")
        mark: marks.Mark = typed.from_json(_TYPES[header["type"]], header)
        if isinstance(mark, marks.Spike):
            payload.require(len(mark.steps) == len(mark.losses) == len(mark.norms))
            payload.require(all(len(row) == len(mark.paths) for row in mark.norms))
        return mark

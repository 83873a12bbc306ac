"""Frames: the answers of the `_tab/` routes, cut down to what is new and packed for static/api.js.

A frame's token holds checksums of its `meta`, of all rows but the last, and of all rows. The tab sends
back the token that it has. Whatever still has the same checksum is left out of the reply, so routes
always work out a whole answer and a resume or a late record can never leave the tab with a wrong one.
The last row is apart because it is a bucket that may still be filling.
"""

from __future__ import annotations

import dataclasses
import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any] | list[Any]


@dataclass(frozen=True, eq=False)
class Frame:
    meta: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Column] = field(default_factory=dict)
    """All of one length, oldest row first. Arrays arrive flattened, as float32 or else float64."""

    def __len__(self) -> int:
        return next(map(len, self.columns.values()), 0)

    @cached_property
    def portable(self) -> tuple[Any, dict[str, Column], str]:
        """Its meta and columns as they travel, and its token."""
        meta, rows = plain(self.meta), len(self)
        columns = {name: _portable(column) for name, column in self.columns.items()}
        sums = _checksum(meta, 0), rows, _rows_checksum(columns, rows - 1), _rows_checksum(columns, rows)
        return meta, columns, ".".join(map(str, sums))

    @property
    def nbytes(self) -> int:
        """Roughly, and with the portable copy."""
        return 4000 + sum(
            1000 * len(c) if isinstance(c, list) else 2 * c.nbytes for c in self.columns.values()
        )


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. As in TensorBoard's routes, NaN and the infinities are strings."""
    if isinstance(value, (np.ndarray, np.generic)):
        finite = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if finite else plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return {
        name: plain(item) for name, item in (value if isinstance(value, Mapping) else vars(value)).items()
    }


def only(record: object, names: Sequence[str]) -> dict[str, Any]:
    """The named attributes, so that a field added to a class does not become public by itself."""
    return {name: getattr(record, name) for name in names}


def known_fields(record: Any) -> dict[str, Any]:
    """A dataclass's fields that are not None. `vars` would lack the defaults of one that was decoded."""
    values = {item.name: getattr(record, item.name) for item in dataclasses.fields(record)}
    return {name: value for name, value in values.items() if value is not None}


def difference(frame: Frame, have: str) -> dict[str, Any]:
    """What turns the frame with the token `have` into this one."""
    (meta, columns, token), rows = frame.portable, len(frame)
    if token == have:
        return {"token": token}
    parts = have.split(".")
    valid = len(parts) == 4 and all(part.isdecimal() and len(part) < 12 for part in parts)
    old_meta, old_rows, *old_sums = map(int, parts) if valid else (-1, 0, -1, -1)
    candidates = zip((old_rows - 1, old_rows), old_sums, strict=True)
    kept = max((n for n, old in candidates if 0 < n <= rows and _rows_checksum(columns, n) == old), default=0)
    answer = {"token": token, "rows": rows, "kept": kept}
    return {
        **answer,
        **({} if token.startswith(f"{old_meta}.") else {"meta": meta}),
        "columns": {name: column[kept:] for name, column in columns.items()},
    }


def pack(answers: Sequence[Mapping[str, Any]]) -> bytes:
    """The length of a JSON header, the header, and the bytes of the arrays that it points to."""
    blocks: list[bytes] = []
    offset = 0

    def pointer(array: NDArray[Any]) -> dict[str, int]:
        nonlocal offset
        blocks.append(array.tobytes())
        offset += array.nbytes
        return {"offset": offset - array.nbytes, "length": array.size, "bytes": array.itemsize}

    header = json.dumps(answers, default=pointer, separators=(",", ":")).encode()
    return b"".join([struct.pack("<I", len(header)), header, *blocks])


def _portable(column: Column) -> Column:
    if isinstance(column, list):
        return [plain(item) for item in column]
    return np.ascontiguousarray(column, "<f4" if column.dtype == np.float32 else "<f8")


def _rows_checksum(columns: Mapping[str, Column], rows: int) -> int:
    total = 0
    for name, column in columns.items():
        total = _checksum(column[: max(rows, 0)], zlib.crc32(name.encode(), total))
    return total


def _checksum(value: Any, start: int) -> int:
    return zlib.crc32(value.data if isinstance(value, np.ndarray) else json.dumps(value).encode(), start)

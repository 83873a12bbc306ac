"""The origin files: a fixed sample of each weight at its first snapshot.

They lie beside a segment's event files, since only a resuming writer needs them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.errors import FormatError
from tb_layerview._events import payload
from tb_layerview._events.storage import Location

_PREFIX = "origin-"


def file_name(number: int) -> str:
    return f"{_PREFIX}{number}.bin"


def encode(samples: Mapping[str, NDArray[Any]]) -> bytes:
    values = payload.compact(np.concatenate(list(samples.values()), dtype=np.float64))
    return payload.pack({"weights": [[path, len(s)] for path, s in samples.items()]}, {"values": values})


def read(segment: Location) -> dict[str, NDArray[Any]]:
    """The samples in a segment's directory, by path. Damaged files are passed over."""
    samples = {}
    for name in segment.files():
        if name.startswith(_PREFIX):
            with contextlib.suppress(FormatError, OSError), payload.decoding():
                record, start = payload.unpack((segment / name).read()), 0
                for path, length in record.header["weights"]:
                    samples[path] = record.arrays["values"].reshape(-1)[start : start + length]
                    start += length
    return samples

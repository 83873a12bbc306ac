"""The origin files: a fixed sample of each weight at its first snapshot.

They lie beside a segment's event files, since only a resuming writer needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import messages
from tb_layerview._core.errors import FormatError
from tb_layerview._core.paths import natural_key
from tb_layerview._events import payload
from tb_layerview._events.storage import Location

_PREFIX = "origin-"
_WEIGHTS_A_FILE = 1024
"""So many stay within a record's limits, however long their paths."""


def files(table: int, samples: Mapping[str, NDArray[Any]]) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file for the samples that a snapshot took."""
    items = list(samples.items())
    for part, start in enumerate(range(0, len(items), _WEIGHTS_A_FILE)):
        own = items[start : start + _WEIGHTS_A_FILE]
        values = payload.compact(np.concatenate([sample for _, sample in own], dtype=np.float64))
        header = {"weights": [[path, len(sample)] for path, sample in own]}
        yield f"{_PREFIX}{table}-{part}.bin", payload.pack(header, {"values": values})


def read(
    segment: Location, names: Iterable[str], tell: Callable[[str], None] = messages.warn
) -> dict[str, NDArray[Any]]:
    """The latest samples among a segment's files, by path. `tell` hears of each file that is lost."""
    samples = {}
    for name in sorted((name for name in names if name.startswith(_PREFIX)), key=natural_key):
        try:
            with payload.decoding():
                record, start = payload.unpack((segment / name).read()), 0
                for path, length in record.header["weights"]:
                    samples[path] = record.arrays["values"].reshape(-1)[start : start + length]
                    start += length
        except (FormatError, OSError) as error:
            tell(f"{name} cannot be read ({error}), so its weights' drift is measured from the resume.")
    return samples

"""A sampler's checkpoint: a file for each block of results, and a head that says how far they go.

The head is replaced last and in one step, so a kill at any moment leaves a whole checkpoint.
"""

from __future__ import annotations

import dataclasses
import io
import json
import secrets
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tb_layerview._core.errors import FormatError
from tb_layerview._events import metadata
from tb_layerview._events.storage import Location
from tb_layerview._session import resuming
from tb_layerview.tfp._transitions import Arrays

_HEAD = "sampler.npz"
_VERSION = 1
_DAMAGE = (ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile, FileNotFoundError)


@dataclass
class Head:
    fingerprint: dict[str, str]
    seed: list[int]
    first_step: int
    """The run's step before this sampler's first draw."""
    draws: int = 0
    """Made so far, burn-in included."""
    results: int = 0
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    """Keeps these blocks apart from those of an earlier sampler in the same run."""


class Checkpoint:
    def __init__(self, log_dir: Location, run: str) -> None:
        self.run = run
        self.directory = log_dir / metadata.CHECKPOINTS / run
        self._saved_blocks = 0

    @classmethod
    def find(cls, log_dir: Location, own: str) -> Checkpoint | None:
        """That of the run `own`, else that of the newest run that has one."""
        candidates = (cls(log_dir, run) for run in [own, *reversed(resuming.runs_in(log_dir))])
        return next((found for found in candidates if _HEAD in found.directory.files()), None)

    def save(self, head: Head, position: Arrays, blocks: Sequence[Arrays]) -> None:
        """Raises OSError. The next call makes up for one that failed."""
        first = head.results - sum(len(block[0]) for block in blocks[self._saved_blocks :])
        for block in blocks[self._saved_blocks :]:
            self._block_file(head, first).write(_encode({}, block))
            first += len(block[0])
            self._saved_blocks += 1
        (self.directory / _HEAD).write(_encode(dataclasses.asdict(head), position))

    def load(self) -> tuple[Head, Arrays, list[Arrays]]:
        """The head, the flat position and the blocks of results."""
        try:
            fields, position = _decode((self.directory / _HEAD).read())
            head, count = Head(**fields), 0
            blocks = []
            while count < head.results:
                blocks.append(_decode(self._block_file(head, count).read())[1])
                count += len(blocks[-1][0]) or head.results + 1
            if count != head.results:
                raise ValueError(f"its blocks do not add up to {head.results} results")
        except _DAMAGE as error:
            raise FormatError(
                f"The checkpoint in {self.directory} cannot be read ({error}). "
                "Start afresh with resume=False."
            ) from error
        self._saved_blocks = len(blocks)
        return head, position, blocks

    def _block_file(self, head: Head, first: int) -> Location:
        return self.directory / f"results-{head.token}-{first}.npz"


def _encode(header: dict[str, Any], arrays: Arrays) -> bytes:
    if any(np.asarray(array).dtype.kind not in "biufc" for array in arrays):
        raise TypeError("the trace and the kernel's results must hold only numbers that NumPy knows")
    buffer = io.BytesIO()
    np.savez(buffer, np.array(json.dumps({"version": _VERSION, **header})), *arrays)
    return buffer.getvalue()


def _decode(data: bytes) -> tuple[dict[str, Any], Arrays]:
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        text, *arrays = (file[f"arr_{i}"] for i in range(len(file.files)))
    header = dict(json.loads(str(text)))
    if header.pop("version") != _VERSION:
        raise ValueError("it is from another release of tb-layerview")
    return header, arrays

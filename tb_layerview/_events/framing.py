"""TFRecord framing: length, its checksum, data, its checksum."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import google_crc32c

from tb_layerview._core.limits import MAX_RECORD_BYTES

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_LONGEST = MAX_RECORD_BYTES + 2**20
_SEARCH_BLOCK = 2**20
_CANDIDATE = re.compile(rb"(?=\0{4}(?!\0{4}))")


class Frame(NamedTuple):
    offset: int
    """Where the data starts in the file."""
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data) + _CHECKSUM.size


class Damage(NamedTuple):
    offset: int
    length: int
    at_end: bool
    """A file that ends in mid-record is what a kill leaves, and what a live writer shows."""


def frame(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return b"".join([length, _CHECKSUM.pack(_masked(length)), data, _CHECKSUM.pack(_masked(data))])


def scan(file: IO[bytes], start: int = 0) -> Iterator[Frame | Damage]:
    """Every sound record of a file, and the stretches between them that are not."""
    size = file.seek(0, os.SEEK_END)
    position, wasted = file.seek(start), 0
    while position < size:
        length = _length(file.read(_HEADER.size))
        if length is not None and position + length + 16 <= size:
            data, checksum = file.read(length), file.read(_CHECKSUM.size)
            if checksum == _CHECKSUM.pack(_masked(data)):
                yield Frame(position + _HEADER.size, data)
                position += length + 16
                continue
            wasted += length
        # Bytes may be missing from a record, so the next is sought inside it too. A file made of
        # overlapping records would be read again and again that way.
        skip = length if length and wasted > 4 * size else 1
        following = _next_header(file, position + skip, size)
        cut_short = size - position < (_HEADER.size if length is None else length + 16)
        yield Damage(position, following - position, following == size and cut_short)
        position = file.seek(following)


def _masked(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return int(length) if length <= _LONGEST and checksum == _masked(header[:8]) else None


def _next_header(file: IO[bytes], position: int, size: int) -> int:
    """A length's upper four bytes are zeros and its checksum follows, which marks the candidates."""
    block_size = 4096
    while position < size:
        file.seek(position)
        block = file.read(block_size + _HEADER.size)
        for match in _CANDIDATE.finditer(block, 4):
            start = match.start() - 4
            if _length(block[start : start + _HEADER.size]) is not None:
                return position + start
        position += block_size
        block_size = min(2 * block_size, _SEARCH_BLOCK)
    return size

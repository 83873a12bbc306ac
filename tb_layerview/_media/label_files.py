"""Reads a file of labels for the Projector, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from tb_layerview._core import paths
from tb_layerview._core.errors import ArgumentError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORM = "It needs a line for each vector, and over several columns, which tabs separate, a header line."

Rows = list[list[str]]


class Labels(NamedTuple):
    columns: dict[str, list[str]]
    doubt: str | None
    """What had to be assumed about the file."""


def read_labels(data: bytes, count: int, name: str) -> Labels:
    """The labels of `count` vectors, which tells a header from a label. `name` is for messages."""
    text, doubt = _decode(data, name)
    text = unicodedata.normalize("NFC", re.sub(r"\r*\n|\r", "\n", text)).removesuffix("\x1a")
    for rows in _readings(text, count):
        if columns := _columns(rows, count):
            if len(columns) == 1 and len(rows) > count:
                header = f"{name} has one line more than there are vectors; its first is taken as a header."
                doubt = f"{doubt} {header}" if doubt else header
            return Labels(columns, doubt)
    lines = text.rstrip("\n").split("\n") if text.strip("\n") else []
    width = lines[0].count("\t") + 1 if lines else 1
    for number, line in enumerate(lines, 1):
        if line.strip() and (found := line.count("\t") + 1) != width:
            raise ArgumentError(
                f"Line {number} of {name} has {found} columns, and line 1 has {width}. {_FORM}"
            )
    if len(lines) == count:
        raise ArgumentError(f"{name} has {width} columns and no header line to name them.")
    raise ArgumentError(f"{name} has {len(lines):,} lines for {count:,} vectors. {_FORM}")


def _decode(data: bytes, name: str) -> tuple[str, str | None]:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    # In UTF-16 at least each line end has a zero byte.
    if encoding == "utf-8" and 2 * data.count(0) > data.count(b"\n") + 2 and len(data) % 2 == 0:
        encoding = "utf-16-be" if data[0::2].count(0) > data[1::2].count(0) else "utf-16-le"
    try:
        return data.decode(encoding).lstrip("\ufeff"), None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # In Western text accented letters stand among plain ones; other code pages fill whole words.
    if encoding == "utf-8" and not re.search(rb"[\x80-\xff]{4}|[\x00\x81\x8d\x8f\x90\x9d]", data):
        doubt = f"{name} is not UTF-8, and was read as Windows-1252. If labels look wrong, save it as UTF-8."
        return data.decode("cp1252"), doubt
    raise ArgumentError(f"Line {line} of {name} is not text in UTF-8 or UTF-16. Save the file as UTF-8.")


def _readings(text: str, count: int) -> Iterator[Rows]:
    """Ways to take the text, the likeliest first."""
    declared = re.match(r"sep=(.)\n", text)
    text = text[declared.end() :] if declared else text
    for delimiter in declared[1] if declared else "\t" if "\t" in text else ";,|\t":
        for rows in _splits(text, delimiter):
            while rows and not "".join(rows[-1]).strip() and len(rows) > count + (len(rows[0]) > 1):
                rows.pop()
            # Labels may hold commas, so only a full table with a header counts as separated by them.
            if delimiter == "\t" or (
                len(rows) > count and len({len(row) for row in rows if row}) == 1 < len(rows[0])
            ):
                yield rows
                yield [row for row in rows if "".join(row).strip()]


def _splits(text: str, delimiter: str) -> Iterator[Rows]:
    plain = [line.split(delimiter) if line else [] for line in text.removesuffix("\n").split("\n")]
    # A vocabulary may hold a lone quotation mark, which is a label and opens nothing.
    if '"' in text and not any(cell == '"' for row in plain for cell in row):
        try:
            quoted = list(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True))
        except csv.Error:
            pass
        else:
            yield quoted
    yield plain


def _columns(rows: Rows, count: int) -> dict[str, list[str]] | None:
    if len(rows) not in (count, count + 1):
        return None
    # Spreadsheets save the empty columns around a table.
    width = max(map(len, rows))
    used = [i for i in range(width) if any(i < len(row) and row[i] for row in rows)] or [0]
    table = [[row[i] if i < len(row) else "" for i in used] for row in rows]
    if len(used) > 1 and len(rows[0]) <= used[-1]:
        return None
    if len(rows) == count:
        return {"label": [row[0] for row in table]} if len(used) == 1 else None
    # With a blank line in it, a single column that is one too long need not start with a header.
    if not all("".join(row).strip() for row in (table if len(used) == 1 else table[:1])):
        return None
    columns: dict[str, list[str]] = {}
    for i, (title, *values) in enumerate(zip(*table, strict=True), 1):
        columns[paths.unique(title.strip() or f"column {i}", columns)] = values
    return columns

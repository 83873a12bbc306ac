"""Text for a terminal, in which users' names stay text."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

_REORDERING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")
_UNSAFE = ("Cc", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """`text` with what would move the cursor, start a line or reorder it spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if c in _REORDERING or unicodedata.category(c) in _UNSAFE else c for c in text
    )


def table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Aligned lines. The first `left` columns are flush left, the rest flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, column: int) -> str:
        gap = " " * (widths[column] - _width(cell))
        return cell + gap if column < left else gap + cell

    return ["  ".join(pad(cell, i) for i, cell in enumerate(row)).rstrip() for row in cells]


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))

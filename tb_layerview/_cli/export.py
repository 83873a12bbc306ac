"""Write scalars, histogram statistics or layers' figures as tidy CSV."""

from __future__ import annotations

import argparse
import csv
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tb_layerview._cli import logdir
from tb_layerview._cli.terminal import printable
from tb_layerview._core.errors import unknown_name
from tb_layerview._runs.run import log_of
from tb_layerview._runs.tables import TABLES, Stretch

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_END = b"\r\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    logdir.add_argument(parser)
    parser.add_argument("--out", required=True, metavar="FILE.csv", help="the file to write")
    parser.add_argument("--run", metavar="NAME", help="only this run, by its path below LOGDIR")
    parser.add_argument("--what", choices=list(TABLES), default="scalars", help="default: scalars")


def run(args: argparse.Namespace) -> int:
    runs = logdir.runs_in(args.logdir, histograms=args.what != "scalars")
    if args.run is not None:
        if runs.get(args.run) is None:
            raise unknown_name("run", args.run, runs)
        runs = {args.run: runs[args.run]}
    layout, count = TABLES[args.what], 0
    with open(args.out, "wb") as file:
        file.write(_quoted([*layout.texts, *layout.numbers]) + _END)
        for each in runs.values():
            for stretch in layout.stretches(log_of(each)):
                file.write(_lines(stretch))
                count += len(stretch.numbers[0])
    print(f"Wrote {count:,} rows of {args.what} to {printable(args.out)}.")
    return 0


def _lines(stretch: Stretch) -> bytes:
    start = _quoted(map(_as_text, stretch.texts)) + b","
    return start + _numbers(stretch.numbers).replace(b"\n", _END + start) + _END


def _numbers(columns: list[NDArray[Any]]) -> bytes:
    """A line for each row. Spelling numbers is most of the work, so orjson does it for all cells at once.

    Its list is then edited in place. NUL marks what is to go, and "M" stands for minus infinity.
    """
    table = np.column_stack([np.ma.filled(column, np.nan) for column in columns]).astype(np.float64)
    lacking = np.column_stack([np.ma.getmaskarray(column) for column in columns])
    spelled = bytearray(orjson.dumps(table.ravel(), option=orjson.OPT_SERIALIZE_NUMPY))
    text = np.frombuffer(spelled, np.uint8)
    ends = np.append(np.flatnonzero(text == ord(",")), len(text) - 1).reshape(table.shape)

    def overwrite(cell_ends: NDArray[np.intp], tail: bytes) -> None:
        text[cell_ends[:, None] + np.arange(-len(tail), 0)] = list(tail)

    whole = ends[:, [column.dtype.kind == "i" for column in columns]]
    overwrite(whole[text[whole - 2] == ord(".")], b"\0\0")
    # JSON has "null" for each of these.
    for word, where in (
        (b"nan", np.isnan(table)),
        (b"inf", table == np.inf),
        (b"M", table == -np.inf),
        (b"", lacking),
    ):
        overwrite(ends[where], word.ljust(4, b"\0"))
    text[ends[:, -1]] = ord("\n")
    # A spreadsheet takes "-inf" for a formula. This is a number too large for any parser's float.
    return bytes(spelled[1:-1]).translate(None, b"\0").replace(b"M", b"-1e999")


def _quoted(texts: Iterable[str]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(texts)
    return line.getvalue().encode(errors="backslashreplace").removesuffix(_END)


def _as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    name = name.replace("\0", "\\x00")
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) or name[:1] in ("\t", "\r", "\n") else name

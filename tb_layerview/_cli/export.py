"""Write scalars, histogram statistics or layers' figures as tidy CSV."""

from __future__ import annotations

import argparse
import csv
import io
import itertools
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
_END = "\r\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    logdir.add_argument(parser)
    parser.add_argument("--out", required=True, metavar="FILE.csv", help="the file to write")
    parser.add_argument("--run", metavar="NAME", help="only this run, by its path below LOGDIR")
    parser.add_argument("--what", choices=list(TABLES), default="scalars", help="default: scalars")


def run(args: argparse.Namespace) -> int:
    runs = logdir.runs_in(args.logdir)
    if args.run is not None:
        if runs.get(args.run) is None:
            raise unknown_name("run", args.run, runs)
        runs = {args.run: runs[args.run]}
    layout, count = TABLES[args.what], 0
    with open(args.out, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        file.write(_quoted([*layout.texts, *layout.numbers]) + _END)
        for each in runs.values():
            for stretch in layout.stretches(log_of(each)):
                file.write(_lines(stretch))
                count += len(stretch.numbers[0])
    print(f"Wrote {count:,} rows of {args.what} to {printable(args.out)}.")
    return 0


def _lines(stretch: Stretch) -> str:
    start = _quoted(map(_as_text, stretch.texts)) + ","
    alike = (_rows(list(own)) for _, own in itertools.groupby(stretch.numbers, lambda column: column.dtype))
    return start + (_END + start).join(map(",".join, zip(*alike, strict=True))) + _END


def _rows(columns: list[NDArray[Any]]) -> list[str]:
    """Spelling numbers is most of the work. orjson gives the digits of `repr`, many times as fast."""
    table = np.column_stack([np.ma.filled(column, np.nan) for column in columns])
    text = orjson.dumps(table, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].decode()
    if np.isfinite(table).all():
        return text.split("],[")
    rows = text.replace("null", "").split("],[")
    lacking = np.column_stack([np.ma.getmaskarray(column) for column in columns])
    for i, place in np.argwhere(~np.isfinite(table) & ~lacking).tolist():
        cells = rows[i].split(",")
        # A spreadsheet takes "-inf" for a formula. This is a number too large for any parser's float.
        cells[place] = "-1e999" if table[i, place] < 0 else repr(table[i, place].item())
        rows[i] = ",".join(cells)
    return rows


def _quoted(texts: Iterable[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(texts)
    return line.getvalue().removesuffix(_END)


def _as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    name = name.replace("\0", "\\x00")
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) or name[:1] in ("\t", "\r", "\n") else name

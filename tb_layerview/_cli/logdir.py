"""The LOGDIR argument of the commands that read runs."""

from __future__ import annotations

import argparse

from tb_layerview._core.errors import NoRunError
from tb_layerview._runs.reading import runs_below
from tb_layerview._runs.run import Run


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", help="a run's directory, or one with runs below it")


def runs_in(logdir: str, *, histograms: bool = True) -> dict[str, Run]:
    """No run is an error, so that a mistyped path cannot pass a CI gate.

    Without `histograms`, they are read only if the runs hold nothing else.
    """
    runs = runs_below(logdir, histograms=histograms)
    if not runs:
        raise NoRunError(f"There is no run in {logdir!r}. `tb-layerview doctor LOGDIR` looks for the reason.")
    if not any(run.splits or run.draw_names() for run in runs.values()):
        if not histograms:
            return runs_in(logdir)
        reasons = [note.reason for run in runs.values() for note in run.notes]
        raise NoRunError(" ".join([f"No run in {logdir!r} holds any readable data.", *reasons[:3]]))
    return runs

"""Summarize each run: its metrics, findings and layers."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Iterator
from typing import Any

from tb_layerview._cli import logdir
from tb_layerview._cli.summary import LAYER_FIGURES, summarize
from tb_layerview._cli.terminal import printable, table
from tb_layerview._core import run_labels
from tb_layerview._health.finding import SEVERITIES

_WIDTH = 100
_ECHOES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    logdir.add_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--fail-on", choices=SEVERITIES[::-1], help="exit with 1 if a run has a finding this bad or worse"
    )


def run(args: argparse.Namespace) -> int:
    summaries = [summarize(each) for each in logdir.runs_in(args.logdir).values()]
    if args.json:
        print(json.dumps({"runs": summaries}, indent=2, allow_nan=False))
    else:
        trials = {summary["name"]: summary["config"].get(run_labels.TRIAL) for summary in summaries}
        labels = run_labels.labels(trials, args.logdir, trials)
        print("\n\n".join("\n".join(_lines(summary, labels[summary["name"]])) for summary in summaries))
    failing = SEVERITIES[: SEVERITIES.index(args.fail_on) + 1] if args.fail_on else ()
    return int(any(finding["severity"] in failing for s in summaries for finding in s["findings"]))


def _lines(summary: dict[str, Any], label: str) -> Iterator[str]:
    yield f"Run {printable(label)}, last step {summary['last_step']:,}"
    yield from _wrapped(", ".join(f"{name}={value}" for name, value in summary["config"].items()), "  ")
    sections = {
        "Metrics": _metrics(summary["metrics"]),
        "Findings": [line for finding in summary["findings"] for line in _finding(finding)] or ["None."],
        "Layers, at the last snapshot": _layers(summary["layers"]),
        "Notes": [line for note in summary["notes"] for line in _wrapped(_note(note), "")],
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


def _metrics(metrics: list[dict[str, Any]]) -> list[str]:
    names, numbers = ("name", "split", "view"), ("first", "last", "min", "max")
    rows = [[*(m[name] for name in names), *(_number(m[name]) for name in numbers)] for m in metrics]
    return table([[*names, *numbers], *rows], left=len(names)) if rows else []


def _finding(finding: dict[str, Any]) -> Iterator[str]:
    yield f"{finding['severity'].upper()} {_heading(finding)}"
    yield from _wrapped(finding["message"], "  ")
    echoes = finding["echoes"]
    yield from (f"    echo: {_heading(echo)}" for echo in echoes[:_ECHOES_SHOWN])
    if len(echoes) > _ECHOES_SHOWN:
        yield f"    and {len(echoes) - _ECHOES_SHOWN:,} more, which --json lists"


def _heading(finding: dict[str, Any]) -> str:
    where = f" in {printable(finding['path'])}" if finding["path"] else ""
    return f"{finding['rule']}{where}, from step {finding['step']:,}"


def _layers(layers: list[dict[str, Any]]) -> list[str]:
    figures = [name for name in LAYER_FIGURES if any(layer[name] is not None for layer in layers)]
    rows = [
        [
            layer["path"],
            (layer["type"] or "-") + (" (frozen)" if layer["params"] and layer["trainable"] is False else ""),
            "-" if layer["params"] is None else f"{layer['params']:,}",
            *(_number(layer[name], ".0%" if name in ("dead", "saturated") else ".3g") for name in figures),
        ]
        for layer in layers
    ]
    header = ["layer", "type", "params", *(name.replace("_", " ") for name in figures)]
    return table([header, *rows], left=2) if rows else []


def _note(note: dict[str, Any]) -> str:
    return f"{note['path']}: {note['reason']}" if note["path"] else str(note["reason"])


def _number(value: float | str | None, style: str = ".4g") -> str:
    return "-" if value is None else value if isinstance(value, str) else format(value, style)


def _wrapped(text: str, indent: str) -> list[str]:
    # Paths are never broken, so that they can be searched for.
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [indent + line for line in lines]

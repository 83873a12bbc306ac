"""Find out why the tab is missing or empty."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import re
import shlex
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tb_layerview._cli import installation
from tb_layerview._cli.installation import Installation
from tb_layerview._core.errors import FormatError, LayerViewWarning
from tb_layerview._core.messages import printable
from tb_layerview._core.secrets import scrubbed
from tb_layerview._core.version import VERSION
from tb_layerview._events import metadata, payload, records
from tb_layerview._events.files import is_event_file
from tb_layerview._events.scanning import Scan
from tb_layerview._events.storage import Location, locate
from tb_layerview._measuring import kernel
from tb_layerview._runs.reading import read_runs

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Result(NamedTuple):
    verdict: str
    finding: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="LOGDIR", nargs="?", help="what you pass to tensorboard --logdir")


def run(args: argparse.Namespace) -> int:
    problems = 0
    for verdict, finding, remedy in _examine(None if args.logdir is None else locate(args.logdir, "LOGDIR")):
        print(f"{verdict:<8}{printable(scrubbed(finding))}", flush=True)
        if remedy:
            print(f"{'':<8}{printable(scrubbed(remedy))}")
        problems += verdict == PROBLEM
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return int(problems > 0)


def _examine(root: Location | None) -> Iterator[Result]:
    command = shutil.which("tensorboard")
    found = installation.inspect(command) if command else None
    if command is None:
        yield Result(PROBLEM, "There is no `tensorboard` on PATH.", "Activate the environment that has it.")
    elif found is None:
        remedy = "Install TensorBoard again, or run `tb-layerview doctor` from its environment."
        yield Result(PROBLEM, f"The Python behind {command} cannot be found or run.", remedy)
    else:
        yield from _check_installation(command, found)
        if root is not None and not root.appendable:
            yield from _check_remote(str(root).partition(":")[0], found)
    yield _check_kernel()
    if root is not None:
        yield from _check_logdir(root)


def _check_kernel() -> Result:
    """Of this environment and not TensorBoard's, since it is the training that needs it."""
    if kernel.FAILURE is None:
        vectors = ", with AVX2" if kernel.uses_avx2() else ""
        return Result(OK, f"Histograms are taken by the compiled kernel{vectors}.")
    return Result(
        NOTE,
        f"Histograms are taken by NumPy, which is slower. The kernel is not in use: {kernel.FAILURE}.",
        f"With a C compiler and Python's headers, run: {shlex.quote(sys.executable)} -m pip install "
        f"--force-reinstall --no-deps --no-cache-dir {shlex.quote(_requirement())}",
    )


def _check_installation(command: str, found: Installation) -> Iterator[Result]:
    oldest = _oldest_tensorboard()
    if found.tensorboard is None:
        yield Result(PROBLEM, f"The environment of {command} has no TensorBoard.", _pip(found, "tensorboard"))
    elif _numbers(found.tensorboard) < _numbers(oldest):
        finding = f"{command} is TensorBoard {found.tensorboard}; the tab needs {oldest} or newer."
        yield Result(PROBLEM, finding, _pip(found, f"tensorboard>={oldest}"))
    else:
        yield Result(OK, f"{command} is TensorBoard {found.tensorboard}, run by {found.python}.")

    install = _pip(found, _requirement())
    if found.plugin is None:
        yield Result(PROBLEM, f"The plugin is not registered in the environment of {command}.", install)
    elif found.plugin != VERSION:
        yield Result(PROBLEM, f"TensorBoard has tb-layerview {found.plugin}, and this is {VERSION}.", install)
    else:
        remedy = "A TensorBoard that was started before it was installed needs a restart."
        yield Result(OK, f"tb-layerview {VERSION} is registered there.", remedy)

    if found.failure and found.tensorboard:
        remedy = _pip(found, "setuptools<82") if "pkg_resources" in found.failure else ""
        yield Result(PROBLEM, f"TensorBoard or the plugin cannot be imported there: {found.failure}", remedy)


def _check_remote(scheme: str, found: Installation) -> Iterator[Result]:
    if "tensorflow" not in found.modules:
        needed, *others = ("s3fs", "boto3") if scheme == "s3" else ("fsspec",)
        if {needed, *others}.isdisjoint(found.modules):
            yield Result(PROBLEM, f"TensorBoard needs {needed} to read {scheme}://.", _pip(found, needed))
    elif scheme != "gs" and "tensorflow_io" not in found.modules:
        yield Result(
            PROBLEM,
            f"TensorFlow is installed beside TensorBoard, which then needs tensorflow-io to read {scheme}://.",
            "Run TensorBoard from an environment with tb-layerview[remote] and no TensorFlow.",
        )


def _check_logdir(root: Location) -> Iterator[Result]:
    if not root.is_directory():
        yield Result(PROBLEM, f"{root} does not exist or is not a directory.", "Check the path.")
        return
    files, unreadable = [], dict[str, str]()
    for directory, names in root.walk(unreadable):
        files += [root / directory / name for name in names if is_event_file(name)]
        if "tfevents" in directory.rpartition("/")[2]:
            finding = f"TensorBoard's Python loader takes the directory {root / directory} for an event file."
            yield Result(PROBLEM, finding, "Rename it.")
    for directory, cause in unreadable.items():
        yield Result(PROBLEM, f"{root / directory} cannot be read: {cause}.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LayerViewWarning)  # It would tell of those directories again.
        runs = read_runs(str(root))
    filled = [name for name, run in runs.items() if run.splits or run.draw_names()]
    if filled:
        shown = ", ".join(filled[:5]) + (", ..." if len(filled) > 5 else "")
        yield Result(OK, f"{root} holds {len(filled):,} run{'s' * (len(filled) > 1)} with data: {shown}")
    elif runs:
        yield Result(PROBLEM, f"No run in {root} holds scalars, histograms or draws yet.")
    else:
        why = "its event files hold no scalars or histograms" if files else "it has no event files"
        remedy = "Pass the log_dir of LayerView or Recorder, or a directory above it."
        yield Result(PROBLEM, f"There is no run in {root}: {why}.", remedy)
    for file in files:
        yield from _check_file(file)


def _check_file(location: Location) -> Iterator[Result]:
    faults = Counter[str]()
    for item in (scan := Scan(location)):
        if (record := records.parse(item.data)) and not metadata.is_label(record.tag):
            try:
                payload.unpack(record.data)
            except FormatError as error:
                faults[str(error)] += 1
    if fault := scan.fault:
        harmless = not scan.error and all(part.at_end for part in scan.damage)
        remedy = "read_run reads what follows the damage; TensorBoard's own tabs may stop at it."
        yield Result(
            NOTE if harmless else PROBLEM, f"{location} {fault}.", remedy * bool(scan.sound and not harmless)
        )
    for cause, count in faults.items():
        yield Result(PROBLEM, f"{location} has {count:,} of {scan.sound:,} records unreadable: {cause}.")


def _pip(found: Installation, requirement: str) -> str:
    return f"Run: {shlex.join([found.python, '-m', 'pip', 'install', requirement])}"


def _requirement() -> str:
    """What makes pip install this same package: where it came from, unless that was an index."""
    found = (
        each.read_text("direct_url.json") for each in importlib.metadata.distributions(name="tb-layerview")
    )
    origin = json.loads(next(filter(None, found), "{}"))
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return str(origin.get("url", f"tb-layerview=={VERSION}"))


def _oldest_tensorboard() -> str:
    try:
        requirements = importlib.metadata.requires("tb-layerview") or []
    except importlib.metadata.PackageNotFoundError:
        requirements = []
    return next((m[1] for r in requirements if (m := re.match(r"tensorboard\W*>=([\d.]+)", r))), "0")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]

"""What the `tensorboard` on PATH has installed, which may not be this environment."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Runs in the other environment. What it cannot import ends it, with the cause on the last line.
_PROBE = """
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.metadata, importlib.util, json
found = {}
for each in importlib.metadata.distributions():
    found.setdefault((each.metadata["Name"] or "").lower().replace("_", "-"), each)
ours = found.get("tb-layerview")
points = [p for p in ours.entry_points if p.group == "tensorboard_plugins"] if ours else []
board = found.get("tensorboard") or found.get("tb-nightly")
modules = ("tensorflow", "tensorflow_io", "boto3", "s3fs", "fsspec")
print(json.dumps({
    "tensorboard": board.version if board else None,
    "plugin": ours.version if points else None,
    "modules": [name for name in modules if importlib.util.find_spec(name)],
}), flush=True)
sys.modules["tensorflow"] = None
import tensorboard.default
for point in points:
    point.load()
    import tb_layerview._server.routes, tb_layerview._server.tb_plugin
"""
_PATIENCE = 120


@dataclass(frozen=True)
class Installation:
    python: str
    tensorboard: str | None
    plugin: str | None
    """The version of tb-layerview, if it is registered as a plugin there."""
    modules: tuple[str, ...]
    """Those present of the modules that remote storage depends on."""
    failure: str | None
    """Why TensorBoard or the plugin cannot be imported."""


def inspect(command: str) -> Installation | None:
    """None if the Python behind `command` cannot be found or asked."""
    python = _interpreter(Path(command))
    if python is None:
        return None
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE], capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
        found = json.loads(next((line for line in probe.stdout.splitlines() if line.startswith("{")), ""))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    last_words = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
    failure = last_words if probe.returncode else None
    return Installation(python, found["tensorboard"], found["plugin"], tuple(found["modules"]), failure)


def _interpreter(command: Path) -> str | None:
    with command.open("rb") as file:
        head = file.read(4096).decode(errors="replace")
    # pip goes through /bin/sh where the interpreter's path is long or has spaces.
    named = re.match(r"#!/bin/sh\n'''exec' [\"']?(/.+?)[\"']? \"\$0\"", head) or re.match(
        r"#! ?(?:\S*/env )?(\S*(?:python|pypy)[\d.t]*)\s", head
    )
    if named:
        return shutil.which(named[1])
    # Launchers on Windows, and the shims of version managers, have their Python beside or above them.
    folder = command.resolve().parent
    return shutil.which("python", path=folder) or shutil.which("python", path=folder.parent)

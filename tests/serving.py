"""Runs a real `tensorboard` process on a loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

LOADERS = ("rust", "python")


def command_without(*modules):
    """The `tensorboard` command, as if these modules were not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    return [sys.executable, "-c", f"{hide}; from tensorboard.main import run_main; run_main()"]


def eventually(probe, seconds=90):
    """The first truthy result of `probe`; failed assertions and requests count as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := probe():
                return result
            failure = AssertionError(f"still {result!r} after {seconds} s")
        except (AssertionError, OSError) as error:
            failure = error
        if time.monotonic() > deadline:
            raise failure
        time.sleep(0.2)


@dataclass
class Board:
    url: str
    process: subprocess.Popen

    def fetch(self, path, /, **query):
        """The bytes at a path below TensorBoard's root. A 4xx raises urllib's HTTPError."""
        address = f"{self.url}{path}?{urllib.parse.urlencode(query, doseq=True)}"
        with urllib.request.urlopen(address, timeout=120) as response:
            return response.read()

    def get(self, route, **query):
        """The JSON of one of the plugin's routes."""
        return json.loads(self.fetch(f"data/plugin/layerview/{route}", **query))


@contextlib.contextmanager
def tensorboard(logdir, *flags, loader="rust", command=None, env=None):
    # Hiding TensorFlow saves seconds at each start, and is how many users run TensorBoard.
    command = command or command_without("tensorflow")
    arguments = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    arguments += [f"--load_fast={'true' if loader == 'rust' else 'false'}", *flags]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, *arguments], stdout=output, stderr=output, cwd=scratch, env=env
            )

        def address():
            if process.poll() is not None:
                raise RuntimeError(f"tensorboard exited:\n{log.read_text()}")
            return re.search(r"http://127\.0\.0\.1:\d+\S*/", log.read_text())

        try:
            yield Board(eventually(address, 180)[0], process)
        finally:
            process.kill()
            process.wait()

"""`make gpu`, whose code must be ready on a machine that has a device."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def make_gpu(arguments):
    command, environment = ["make", "gpu", f"ARGS={arguments}"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, check=False
    )


def test_without_a_device_it_says_so_and_fails():
    done = make_gpu("")
    assert done.returncode and "No CUDA device" in done.stderr


def test_the_same_code_runs_on_the_cpu():
    done = make_gpu("--device cpu --quick torch")
    assert done.returncode == 0, done.stdout + done.stderr
    suites = ("Keras on torch", "watch", "transformers", "lightning")
    assert all(f"== contract suite, {suite}" in done.stdout for suite in suites)
    assert done.stdout.count("1 passed") == len(suites)
    assert "watched / plain" in done.stdout and "ours / plain" in done.stdout
    assert done.stdout.count("peak MB") == 2

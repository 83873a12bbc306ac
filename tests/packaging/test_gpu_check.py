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
    assert "== contract suite, Keras on torch and watch and transformers and lightning" in done.stdout
    assert "4 passed" in done.stdout
    assert "watched / plain" in done.stdout and "ours / plain" in done.stdout
    assert "peak MB" in done.stdout

import os
import subprocess
import sys
from pathlib import Path


def run_jax(module, flag, *arguments):
    """In a process of its own, as XLA reads its flags once."""
    environment = os.environ | {"XLA_FLAGS": flag, "JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-m", module, *arguments], Path(__file__).parents[1]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout

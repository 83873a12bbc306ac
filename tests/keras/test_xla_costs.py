"""What the callback adds to a plain step under XLA, read from the compiler's dumps."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tb_layerview as lv
from tests.keras.models import BACKEND

pytestmark = pytest.mark.slow

if BACKEND != "torch":

    def test_a_plain_step_gains_no_loop_no_branch_and_hardly_any_memory(tmp_path):
        environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dumps'}"}
        command = [sys.executable, "-m", f"{__package__}.xla_programs", tmp_path / "run"]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
        steps = []
        for source in sorted((tmp_path / "dumps").glob("*.before_optimizations.txt")):
            if " convolution(" in (text := source.read_text()):
                (buffers,) = source.parent.glob(f"{source.name.split('.')[0]}.*buffer-assignment.txt")
                sizes = re.findall(r"size (\d+),.*preallocated-temp", buffers.read_text())
                steps.append((len(re.findall(r" (while|conditional)\(", text)), max(map(int, sizes))))
        (plain_jumps, plain_bytes), (jumps, temporary_bytes) = steps
        assert jumps == plain_jumps
        assert temporary_bytes <= 1.05 * plain_bytes
        assert lv.read_run(tmp_path / "run").statistic("gradient_peak").values > 0

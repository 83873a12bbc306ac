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

    def test_a_plain_step_gains_no_loop_no_branch_and_keeps_no_output_alive(tmp_path):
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
        # On the CPU a flag's input is a buffer of its own. None of the 19 outputs is kept beyond that.
        assert temporary_bytes - plain_bytes < 3 * (16 * 1024 * 24 * 4)
        assert lv.read_run(tmp_path / "run").statistic("gradient_peak").values > 0

"""What a recorder says, and where."""

import subprocess
import sys

import pytest

import tb_layerview as lv

TWICE = "import sys, tb_layerview as lv\n{}\nfor _ in range(2): lv.Recorder(sys.argv[1]).close()"


@pytest.mark.parametrize(
    ("configuration", "prefix"),
    [("", "tb-layerview: "), ("import logging; logging.basicConfig()", "INFO:tb_layerview:")],
)
def test_a_message_comes_once_on_standard_error(tmp_path, configuration, prefix):
    command = [sys.executable, "-c", TWICE.format(configuration), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (line,) = done.stderr.splitlines()
    assert line.startswith(prefix) and "starting a new run" in line
    assert done.stdout == ""


@pytest.mark.parametrize(("calls", "times"), [(10, 10), (300, 256)])
def test_a_loop_that_never_advances_the_step_is_told_once(tmp_path, calls, times):
    expected = f"'loss' was logged {times} times, all at step 0"
    with pytest.warns(lv.LayerViewWarning, match=expected) as caught, lv.Recorder(tmp_path) as rec:
        for _ in range(calls):
            rec.log_scalars({"loss": 1})
    assert len(caught) == 1
    assert len(lv.read_run(tmp_path).scalars("loss")) == calls


def test_accumulation_before_the_first_update_is_not(tmp_path):
    with lv.Recorder(tmp_path) as rec:
        for batch in range(200):
            rec.log_scalars({"loss": 1}, step=batch // 100)
    assert lv.read_run(tmp_path).notes == []

"""Which directories are taken for runs, and what is said of those that cannot be read."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

import tb_layerview as lv
from tb_layerview._events import summaries

NOBODY = 65_534


def record(log_dir, step=1, **options):
    with lv.Recorder(log_dir, **options) as rec:
        rec.log_scalars({"loss": 1.0}, step=step)


@contextlib.contextmanager
def unprivileged():
    """Root may read any directory."""
    own = os.geteuid()
    os.seteuid(own or NOBODY)
    try:
        yield
    finally:
        os.seteuid(own)


def test_a_dated_stock_log_in_a_folder_named_layerview_is_a_run_of_its_own(tmp_path):
    (stock := tmp_path / "layerview/20260101-093000").mkdir(parents=True)
    (stock / "events.out.tfevents.1").write_bytes(summaries.frame_scalars({"loss": 2.0}, 7))
    record(tmp_path / "ours")
    (segment,) = (tmp_path / "ours/layerview").iterdir()
    segment.rename(segment.with_name("20260102-123456"))
    runs = lv.read_runs(tmp_path)
    steps = {name: run.scalars("loss").steps.tolist() for name, run in runs.items()}
    assert steps == {"ours": [1], "layerview/20260101-093000": [7]}


def test_an_unreadable_directory_gives_a_warning_and_an_unreadable_segment_a_note_too():
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch)).chmod(0o755)
        record(root / "closed")
        record(root / "open")
        record(root / "open", step=2, resume="always")
        for directory in (root / "closed", *root.glob("open/layerview/*.2-*")):
            directory.chmod(0)
        read_runs = lv.read_runs
        with pytest.warns(lv.LayerViewWarning) as warned, unprivileged():
            runs = read_runs(root)
    assert list(runs) == ["open"] and len(warned) == 2
    assert "closed cannot be read (Permission denied)" in str(warned[0].message)
    assert "cannot be read: Permission denied" in runs["open"].notes[-1].reason

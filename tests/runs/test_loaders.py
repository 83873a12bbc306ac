"""Resumes, live writers and damage as a real TensorBoard delivers them, under both of its loaders."""

import io
import itertools
import shutil

import pytest

import tb_layerview as lv
from tb_layerview._events import framing
from tests.files import event_file
from tests.serving import LOADERS, eventually, tensorboard

pytestmark = pytest.mark.slow


def train(rec, steps, value):
    for step in steps:
        rec.log_scalars({"loss": value}, step=step)
        rec.log_tensors({"dense/w": [value]}, step=step)
        rec.flush()


def damaged(directory, change):
    """A run of four steps whose file is changed in the third record of scalars."""
    with lv.Recorder(directory) as rec:
        train(rec, range(4), 1.0)
    file = event_file(directory)
    data = file.read_bytes()
    frame = [frame for frame in framing.scan(io.BytesIO(data)) if b"scalars/0" in frame.data][2]
    file.write_bytes(change(data, frame.offset + frame.data.index(b"scalars/0") + 45))


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    with lv.Recorder(logdir / "resumed") as rec:
        train(rec, range(6), 1.0)
    with lv.Recorder(logdir / "resumed", initial_step=2) as rec:
        train(rec, [3, 4], 2.0)
    damaged(logdir / "torn", lambda data, at: data[:at])
    damaged(logdir / "flipped", lambda data, at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.warns(lv.LayerViewWarning), lv.Recorder(logdir / "deleted") as rec:
        train(rec, range(3), 1.0)
        shutil.rmtree(logdir / "deleted")
        train(rec, range(3, 5), 1.0)
    return logdir


@pytest.fixture(scope="module", params=LOADERS)
def loader(request):
    return request.param


@pytest.fixture(scope="module")
def board(logdir, loader):
    with tensorboard(logdir, loader=loader) as board:
        yield board


def losses(board, run):
    batch = board.get("scalars", run=run, name="loss")["views"]["batch"]
    return dict(zip(batch["steps"], batch["values"], strict=True))


def weights(board, run):
    (h,) = board.get("histograms", run=run, path="dense")["layers"][0]["histograms"]
    return dict(zip(h["steps"], (quantiles[3] for quantiles in h["quantiles"]), strict=True))


def notes(board, run):
    return " ".join(note["reason"] for note in board.get("layers", run=run)["notes"])


def test_a_resume_supersedes_the_same_points_as_in_the_reader(board):
    assert eventually(
        lambda: losses(board, "resumed") == weights(board, "resumed") == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2}
    )


def test_two_live_writers_in_one_log_dir_lose_nothing(board, logdir, loader):
    with lv.Recorder(logdir / loader) as first, lv.Recorder(logdir / loader) as second:
        for end in (15, 30):
            for step in range(end - 15, end):
                train(first, [step], 1.0)
                train(second, [step], 2.0)
            for run, value in [(loader, 1), (f"{loader} (2)", 2)]:
                expected = dict.fromkeys(range(end), value)
                assert eventually(lambda r=run, e=expected: losses(board, r) == weights(board, r) == e)


def test_records_that_come_singly_or_in_bursts_are_each_read_once(board, logdir, loader):
    with lv.Recorder(logdir / f"bursts {loader}") as rec:
        for start, end in itertools.pairwise([0, 1, 2, 5, 6]):
            for step in range(start, end):
                train(rec, [step], step)
            run, expected = f"bursts {loader}", {step: step for step in range(end)}
            assert eventually(lambda r=run, e=expected: losses(board, r) == weights(board, r) == e)
    assert notes(board, run) == ""


def test_a_torn_file_shows_all_that_precedes_the_tear(board):
    assert eventually(lambda: losses(board, "torn") == {0: 1, 1: 1})


def test_a_flipped_byte_never_shows_as_a_wrong_value(board, loader):
    # The Python loader stops at the damaged record. The Rust one delivers it, and our checksum refuses it.
    expected = {"python": {0: 1, 1: 1}, "rust": {0: 1, 1: 1, 3: 1}}[loader]
    assert eventually(lambda: losses(board, "flipped") == expected)
    assert ("1 record of scalars" in notes(board, "flipped")) == (loader == "rust")


def test_a_gap_left_by_bad_storage_shows(board):
    assert eventually(lambda: "Steps 0 to 2 have gaps" in notes(board, "deleted"))
    assert losses(board, "deleted") == weights(board, "deleted") == {3: 1, 4: 1}

"""Resumes, live writers and damage as a real TensorBoard delivers them, under both of its loaders."""

import io
import itertools
import shutil

import pytest

import tb_layerview as lv
from tb_layerview._events import framing, summaries
from tests.files import event_file
from tests.serving import LOADERS, eventually, tensorboard

pytestmark = pytest.mark.slow


def train(rec, steps, value):
    for step in steps:
        rec.log_scalars({"loss": value}, step=step)
        rec.log_tensors({"dense/w": [value]}, step=step)
        rec.flush()


def damaged(directory, change, tag=b"scalars/0"):
    """A run of four steps whose file is changed in the third record of a tag."""
    with lv.Recorder(directory) as rec:
        train(rec, range(4), 1.0)
    file = event_file(directory)
    data = file.read_bytes()
    frame = [frame for frame in framing.scan(io.BytesIO(data)) if tag in frame.data][2]
    file.write_bytes(change(data, frame.offset + frame.data.index(tag) + 45))


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("logs")
    with lv.Recorder(logdir / "resumed") as rec:
        train(rec, range(6), 1.0)
    with lv.Recorder(logdir / "resumed", initial_step=2) as rec:
        train(rec, [3, 4], 2.0)
    damaged(logdir / "torn", lambda data, at: data[:at])
    damaged(logdir / "flipped", flip)
    damaged(logdir / "bins", flip, b"shard-0/0")
    (logdir / "stock").mkdir()
    points = b"".join(summaries.frame_scalars({"loss": 1.0}, step) for step in range(9))
    (logdir / "stock/events.out.tfevents.1").write_bytes(flip(points, len(points) // 2))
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


def test_a_flipped_byte_costs_the_tab_one_record_with_a_note(board):
    assert eventually(lambda: losses(board, "flipped") == {0: 1, 1: 1, 3: 1})
    assert "is damaged at byte" in notes(board, "flipped")


def test_lost_bins_and_a_damaged_stock_log_have_a_note(board):
    assert eventually(lambda: weights(board, "bins") == {0: 1, 1: 1, 2: "NaN", 3: 1})
    assert "is damaged at byte" in notes(board, "bins")
    assert eventually(lambda: "events.out.tfevents.1 is damaged" in notes(board, "stock"))


def test_a_run_is_followed_beyond_damage_that_comes_while_it_is_live(board, logdir, loader):
    with lv.Recorder(logdir / (run := f"live damage {loader}")) as rec:
        train(rec, [0], 1.0)
        assert eventually(lambda: losses(board, run) == {0: 1})
        with event_file(logdir / run).open("ab") as file:
            file.write(b"\xff" * 99)
        for step in (1, 2):
            train(rec, [step], 1.0)
            assert eventually(lambda s=step: losses(board, run) == dict.fromkeys(range(s + 1), 1))
    assert "99 bytes were skipped" in notes(board, run)


def test_damage_is_found_under_a_logdir_spec(logdir):
    with tensorboard("", f"--logdir_spec=named:{logdir / 'flipped'}", loader="python") as board:
        assert eventually(lambda: losses(board, "named") == {0: 1, 1: 1, 3: 1})


def test_a_gap_left_by_bad_storage_shows(board):
    assert eventually(lambda: "Steps 0 to 2 have gaps" in notes(board, "deleted"))
    assert losses(board, "deleted") == weights(board, "deleted") == {3: 1, 4: 1}

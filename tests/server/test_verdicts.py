"""Judging a long run is shared between viewers, and rests while the run grows."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._events.storage import locate
from tb_layerview._runs.catalog import Catalog
from tb_layerview._runs.file_source import FileSource
from tb_layerview._server import verdicts


class Growing:
    """A run of 64 steps and more, whose judging takes `cost` seconds of a clock of its own."""

    def __init__(self, directory):
        self.directory, self.now, self.cost, self.judged = directory, 0.0, 1.0, []
        self.recorder = lv.Recorder(directory).__enter__()
        self.catalog = Catalog(FileSource(locate(directory)))
        self.verdicts = verdicts.Verdicts(self.judge, lambda *both: both)

    def judge(self, log):
        self.now += self.cost
        self.judged.append(log.last_step)
        return log.last_step

    def read(self):
        self.catalog.source = FileSource(locate(self.directory))
        return self.catalog.log(".")

    def at(self, step):
        self.recorder.log_scalars({"loss": 1}, step=step)
        self.recorder.flush()
        return self.read()


@pytest.fixture
def run(tmp_path, monkeypatch):
    run = Growing(tmp_path)
    monkeypatch.setattr(
        verdicts, "time", SimpleNamespace(monotonic=lambda: run.now, thread_time=lambda: run.now)
    )
    yield run
    run.recorder.close()


def test_ten_viewers_cause_one_judging(run):
    log = run.at(64)
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(run.verdicts.lately, [log] * 10)) == [(64, None)] * 10
    assert run.judged == [64]


def test_a_dear_verdict_rests_and_says_how_far_it_goes(run):
    run.verdicts.lately(run.at(63))
    log = run.at(65)

    assert run.verdicts.lately(log) == (63, 63)
    run.now += 250
    assert run.verdicts.lately(log) == (65, None)


def test_a_cheap_verdict_and_the_public_route_never_rest(run):
    run.verdicts.lately(run.at(64))
    run.cost = 0.01

    assert run.verdicts.now(run.at(65)) == 65
    assert run.verdicts.lately(run.at(66)) == (66, None)


@pytest.mark.parametrize("event", ["nan", "spike", "end", "resume", "growth"])
def test_an_event_ends_the_rest(run, event):
    run.verdicts.lately(run.at(64))
    if event == "nan":
        run.recorder._session.writer.mark(marks.NonFinite(65, "dense", "backward", True, 0, 1))
    if event == "spike":
        run.recorder._session.writer.mark(marks.Spike(65, "loss", 9.0, 1.0, (), (), (), (), 0, 1))
    if event == "resume":
        run.recorder.close()
        run.recorder = lv.Recorder(run.directory, resume="always").__enter__()
    step = 81 if event == "growth" else 65
    run.at(step)
    if event == "end":
        run.recorder.close()

    assert run.verdicts.lately(run.read()) == (step, None)

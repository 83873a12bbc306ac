"""A log of format version 1, as its first release wrote it, must always read the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._runs.run import log_of
from tests.events import fixture_log
from tests.reference import assert_matches

LOGDIR = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def run():
    return lv.read_run(LOGDIR / "training")


def test_its_settings_layers_and_marks_are_read(run):
    assert list(lv.read_runs(LOGDIR)) == ["sampling", "training"]
    assert run.config == {"lr": 0.1}
    assert [(x.path, x.type, x.params, x.trainable) for x in run.layers] == [("dense", "Dense", 205, True)]
    assert [mark for mark in log_of(run).marks if not isinstance(mark, marks.Closed)] == fixture_log.MARKS


def test_its_scalars_are_read_with_the_resume_resolved(run):
    assert run.scalars("loss").values.tolist() == [1, 1 / 2, 1 / 3, 1 / 5]
    assert run.scalars("loss", split="validation", view="epoch").values.tolist() == [0.25]
    assert lv.read_run(LOGDIR / "training", superseded=True).scalars("exact").values.tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize("kind", ["weights", "gradients", "updates"])
def test_its_histograms_are_read(run, kind):
    for i, step in enumerate([0, 1, 2, 4]):
        for path, array in fixture_log.tensors(step).items():
            assert_matches(run.histograms(path, kind=kind), i, array)


def test_its_draws_are_read():
    run = lv.read_run(LOGDIR / "sampling")
    np.testing.assert_array_equal(run.draws("mu"), fixture_log.draws())
    np.testing.assert_array_equal(run.sampler_stats("diverging"), fixture_log.draws()[..., 0] > 2)
    assert run.chain_diagnostics("mu").r_hat[-1] == pytest.approx(1, abs=0.1)


def test_it_can_be_continued_with_its_drift(tmp_path):
    shutil.copytree(LOGDIR / "training", tmp_path / "run")
    with lv.Recorder(tmp_path / "run", resume="always") as rec:
        fixture_log.train(rec, [rec.step + 1])
    drift = lv.read_run(tmp_path / "run").statistic("drift", path="dense/kernel")
    np.testing.assert_allclose(drift.values, np.sqrt(200) * np.array([0, 1, 2, 4, 5]), rtol=1e-4)

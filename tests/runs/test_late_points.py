"""A later segment may evaluate a restored model at that model's own, earlier step."""

import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._cli import summary
from tb_layerview._runs.run import log_of
from tb_layerview._server import curves, outline
from tb_layerview._server.query import Query

KEY = {"name": "loss", "split": "validation", "view": "epoch"}


def evaluate(rec, steps):
    for step in steps:
        rec.log_epoch({"loss": 1.0}, step=step, split="validation")


@pytest.fixture(params=["evaluates only", "trains on"])
def run(request, tmp_path):
    with lv.Recorder(tmp_path) as rec:
        rec.log_scalars({"loss": 1.0}, step=300)
        evaluate(rec, range(1, 301))
    with lv.Recorder(tmp_path, initial_step=300) as rec:
        if request.param == "trains on":
            rec.log_scalars({"loss": 1.0}, step=301)
        evaluate(rec, [301])
        rec.log_epoch({"loss": 9.0}, step=100, split="validation")
    return lv.read_run(tmp_path)


def test_the_late_point_takes_its_place_and_replaces_nothing(run):
    points = run.scalars(**KEY)
    assert points.steps.tolist() == sorted([100, *range(1, 302)])
    assert points.values[99:102].tolist() == [1, 9, 1]
    (held_out,) = [each for each in summary.metrics(log_of(run)) if each["split"] == "validation"]
    assert (held_out["step"], held_out["last"]) == (301, 1)


@pytest.mark.parametrize("buckets", [64, 1024])
def test_the_tab_draws_it_at_its_step_and_keeps_the_runs_extent_and_clock(run, buckets):
    query = Query({"run": ".", "buckets": buckets, **KEY}, None, lambda name: log_of(run))
    columns = curves.scalars(query).columns
    assert columns["count"].sum() == 302 and (np.diff(columns["last"]) > 0).all()
    assert columns["max_step"][columns["max"] == 9].tolist() == [100]
    assert [outline.progress(query).meta[name] for name in ("first", "last")] == [1, 301]
    clock, times = curves.clock(query).columns, run.scalars(**KEY).wall_times
    assert clock["seconds"][clock["steps"] == 300] == pytest.approx(times[-2] - times[0])

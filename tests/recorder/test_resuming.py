import numpy as np
import pytest

import tb_layerview as lv


def train(directory, steps, value, **options):
    """The weight moves by one a step; `value` tells the writers apart."""
    with lv.Recorder(directory, **options) as rec:
        for step in range(rec.step + 1, rec.step + steps + 1):
            rec.log_scalars({"loss": value}, step=step)
            rec.log_tensors({f"only{value}": [0.0]}, kind="updates", step=step)
            rec.log_tensors({"w": [float(step), float(step)], "v": [value]}, step=step)


@pytest.mark.parametrize("options", [{}, {"resume": "never"}, {"resume": "never", "initial_step": 0}])
def test_a_used_log_dir_gets_a_new_run_and_the_old_one_stays_whole(tmp_path, caplog, options):
    train(tmp_path / "run", 3, 1)
    assert caplog.text == ""
    train(tmp_path / "run", 2, 2, **options)
    assert "starting a new run, 'run (2)'" in caplog.text
    losses = {name: run.scalars("loss").values.tolist() for name, run in lv.read_runs(tmp_path).items()}
    assert losses == {"run": [1, 1, 1], "run (2)": [2, 2]}
    assert lv.read_run(tmp_path / "run").name == "run (2)"


def test_always_continues_the_newest_run_and_starts_one_where_there_is_none(tmp_path, caplog):
    train(tmp_path / "run", 9, 0, resume="always")
    train(tmp_path / "run", 3, 1, config={"lr": 1, "depth": 4})
    caplog.clear()
    train(tmp_path / "run", 2, 2, resume="always", config={"lr": 2})
    assert caplog.text.count("continuing run 'run (2)' from step 3") == 1
    run = lv.read_run(tmp_path / "run")
    assert run.scalars("loss").values.tolist() == [1, 1, 1, 2, 2]
    assert run.histograms("w").quantiles([0.5])[:, 0].tolist() == [1, 2, 3, 4, 5]
    assert (run.config, run.notes) == ({"lr": 2, "depth": 4}, [])
    assert len(lv.read_runs(tmp_path)) == 2


def test_points_past_the_resumed_step_are_superseded_and_kept(tmp_path):
    train(tmp_path, 6, 1)
    train(tmp_path, 2, 2, initial_step=3)
    run, whole = lv.read_run(tmp_path), lv.read_run(tmp_path, superseded=True)
    assert run.scalars("loss").values.tolist() == run.histograms("v").max.tolist() == [1, 1, 1, 2, 2]
    assert whole.scalars("loss").steps.tolist() == [1, 2, 3, 4, 4, 5, 5, 6]
    assert whole.histograms("v").quantiles([0.5])[:, 0].tolist() == [1, 1, 1, 1, 2, 1, 2, 1]


def test_going_back_further_supersedes_every_segment_in_between(tmp_path):
    train(tmp_path, 4, 1)
    train(tmp_path, 4, 2, resume="always")
    train(tmp_path, 1, 3, initial_step=2)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").values.tolist() == [1, 1, 3]
    assert run.histogram_paths(kind="updates") == ["only1", "only3"]
    with lv.Recorder(tmp_path, resume="always") as rec:
        assert rec.step == 3


def test_always_goes_back_to_where_a_restored_loop_starts(tmp_path):
    train(tmp_path, 6, 1)
    with lv.Recorder(tmp_path, resume="always") as rec:
        rec.log_scalars({"loss": 2}, step=4)
    assert lv.read_run(tmp_path).scalars("loss").values.tolist() == [1, 1, 1, 2]


def test_a_loop_that_logs_its_resumed_step_again_leaves_one_point_there(tmp_path):
    train(tmp_path, 3, 1)
    with lv.Recorder(tmp_path, resume="always") as rec:
        rec.log_scalars({"loss": 2})
        rec.log_tensors({"v": [2]})
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").values.tolist() == run.histograms("v").max.tolist() == [1, 1, 2]


def test_drift_carries_over_a_resume(tmp_path):
    train(tmp_path, 2, 1)
    train(tmp_path, 2, 1, resume="always")
    train(tmp_path, 1, 1, resume="always")
    drift = lv.read_run(tmp_path).statistic("drift", path="w")
    np.testing.assert_allclose(drift.values, np.sqrt(2) * np.arange(5), rtol=1e-6)


def test_drift_carries_over_for_more_weights_than_one_record_holds(tmp_path):
    first = np.random.default_rng(0).standard_normal(1024)
    paths = [f"expert_{i}" for i in range(8_300)]
    with lv.Recorder(tmp_path) as rec:
        rec.log_tensors(dict.fromkeys(paths, first), step=1)
    with lv.Recorder(tmp_path, resume="always") as rec:
        rec.log_tensors(dict.fromkeys(paths[::100], first + 1), step=2)
    run = lv.read_run(tmp_path)
    np.testing.assert_allclose([run.statistic("drift", path=p).values[-1] for p in paths[::100]], 32, 1e-6)


def test_drift_carries_over_from_a_weights_latest_shape(tmp_path):
    with lv.Recorder(tmp_path) as rec:
        for step in range(1, 13):
            rec.log_tensors({"w": np.zeros(step)}, step=step)
    with lv.Recorder(tmp_path, resume="always") as rec:
        rec.log_tensors({"w": np.ones(12)}, step=13)
    assert lv.read_run(tmp_path).statistic("drift", path="w").values[-1] == pytest.approx(12**0.5)


def test_drift_starts_afresh_in_a_run_that_goes_back_to_step_0(tmp_path):
    train(tmp_path, 2, 1)
    train(tmp_path, 2, 50, initial_step=0)
    assert lv.read_run(tmp_path).statistic("drift", path="v").values.tolist() == [0, 0]

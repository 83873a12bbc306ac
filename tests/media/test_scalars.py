"""A recorder's scalars in TensorBoard's own tabs."""

import json
import time

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

import tb_layerview as lv
from tests.serving import LOADERS, eventually, tensorboard


def stock_steps(directory):
    events = plugin_event_accumulator.EventAccumulator(
        str(directory), tensor_size_guidance={"scalars": 0}
    ).Reload()
    return {tag: [event.step for event in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


def test_all_epoch_values_and_the_first_thousand_of_a_batch_value_then_one_a_second(tmp_path, monkeypatch):
    now = [1.8e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    with lv.Recorder(tmp_path):
        for step in range(1, 1_101):
            now[0] += 1 / 32
            lv.log_scalars({"loss": 1 / step, **({"late": 1.0} if step > 1_090 else {})}, step=step)
            lv.log_epoch({"accuracy": 0.5}, step=step, split="validation")
    assert stock_steps(tmp_path / "train") == {
        "loss": [*range(1, 1_001), 1_032, 1_064, 1_096],
        "late": list(range(1_091, 1_101)),
    }
    assert stock_steps(tmp_path / "validation") == {"epoch_accuracy": list(range(1, 1_101))}
    (run,) = lv.read_runs(tmp_path).values()
    assert len(run.scalars("loss")) == len(run.scalars("accuracy", split="validation", view="epoch")) == 1_100


def test_log_epoch_does_nothing_without_a_recorder_and_follows_its_step(tmp_path):
    lv.log_epoch({"loss": 1.0})
    with lv.Recorder(tmp_path) as rec:
        rec.step = 7
        lv.log_epoch({"loss": 2.0})
    found = lv.read_run(tmp_path).scalars("loss", view="epoch")
    assert (found.steps.tolist(), found.values.tolist()) == ([7], [2.0])


@pytest.mark.slow
@pytest.mark.parametrize("loader", LOADERS)
def test_the_stock_tab_serves_them_and_ours_shows_one_run(tmp_path, loader):
    with lv.Recorder(tmp_path / "run") as rec:
        for step in (1, 2):
            rec.log_scalars({"loss": 1 / step}, step=step)
    with tensorboard(tmp_path, loader=loader) as board:
        served = eventually(
            lambda: json.loads(board.fetch("data/plugin/scalars/scalars", run="run/train", tag="loss"))
        )
        assert [point[1:] for point in served] == [[1, 1.0], [2, 0.5]]
        eventually(lambda: board.get("_tab/runs")["labels"] == [["run", "run"]])

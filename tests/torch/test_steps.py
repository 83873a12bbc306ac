"""The loop's values and the layers' lie on one axis, however the loop counts and whenever it logs."""

import pytest
import torch

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import loss_of, mlp

pytestmark = pytest.mark.slow


def record(log_dir, numbers, *, bad=None, every=1, batches=1, when="after", explicit=True, **options):
    """`numbers` has the loop's step for each batch. The batch with the number `bad` has a large loss."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with lv.Recorder(log_dir, "5 steps", **options) as rec:
        watch(model, optimizer)
        for i, number in enumerate(numbers, 1):
            loss = loss_of(model, 0) * (100 if number == bad else 1)
            for moment in ("before", "between", "after"):
                if moment == "between":
                    loss.backward()
                if moment == "after" and i % batches == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if moment == when and i % every == 0:
                    rec.log_scalars({"loss": loss}, step=number if explicit else None)
    return lv.read_run(log_dir)


def peak(series):
    return int(series.steps[series.values.argmax()])


@pytest.mark.parametrize("when", ["before", "between", "after"])
@pytest.mark.parametrize(
    "numbers", [range(1, 21), range(20), range(401, 421), range(512, 10_241, 512)], ids=str
)
def test_the_layers_take_the_loops_own_steps(tmp_path, numbers, when):
    run = record(tmp_path, numbers, bad=numbers[14], when=when)
    for series in (run.scalars("loss"), run.scalars("gradient_norm"), run.statistic("gradient_peak", "head")):
        assert (series.steps.tolist(), peak(series)) == (list(numbers), numbers[14])
    assert run.histograms("head/weight").steps[[0, -1]].tolist() == [max(numbers[0] - 1, 0), numbers[-1]]
    assert len(run.histograms("head/weight", kind="gradients")) >= 3
    assert run.notes == []


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("checkpoint", [20, 45, 50, 60])
def test_a_resumed_loop_may_start_before_the_end_of_its_log_or_after_it(tmp_path, checkpoint, every):
    record(tmp_path, range(1, 51))
    numbers = range(checkpoint + 1, checkpoint + 41)
    run = record(tmp_path, numbers, bad=checkpoint + 20, every=every, resume="always")
    assert run.scalars("gradient_norm").steps.tolist() == [*range(1, min(checkpoint, 50) + 1), *numbers]
    assert peak(run.scalars("loss")) == peak(run.statistic("gradient_peak")) == checkpoint + 20
    assert run.histograms("head/weight").steps[-1] == numbers[-1]


@pytest.mark.parametrize("when", ["before", "between", "after"])
@pytest.mark.parametrize("batches", [1, 4])
def test_without_a_step_a_batchs_values_are_at_its_update(tmp_path, batches, when):
    run = record(tmp_path, range(1, 25), bad=14, batches=batches, when=when, explicit=False)
    assert run.scalars("loss").steps.tolist() == [i // batches + 1 for i in range(24)]
    assert peak(run.scalars("loss")) == peak(run.scalars("gradient_norm")) == 13 // batches + 1


def test_a_loop_that_counts_batches_has_each_update_at_its_last_batch(tmp_path):
    run = record(tmp_path, range(1, 25), batches=4)
    assert run.scalars("gradient_norm").steps.tolist() == [4, 8, 12, 16, 20, 24]


def test_a_pass_for_the_accuracy_begins_no_step(rec, read):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watch(model, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of(model, 0)).backward()
        optimizer.step()
        rec.log_scalars({"accuracy": loss_of(model, 0)})
        rec.log_scalars({"loss": loss})
    run = read()
    assert run.scalars("loss").steps.tolist() == run.scalars("accuracy").steps.tolist() == [1, 2, 3]


def test_epochs_in_the_place_of_steps_move_nothing_and_leave_a_note(tmp_path):
    run = record(tmp_path, [epoch for epoch in range(3) for _ in range(10)], every=10)
    assert run.scalars("gradient_norm").steps.tolist() == list(range(1, 31))
    assert ["different axes" in note.reason for note in run.notes] == [True]


def test_the_loss_of_the_step_before_moves_nothing(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with lv.Recorder(tmp_path) as rec:
        watch(model, optimizer)
        for step in range(1, 6):
            loss_of(model, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step > 1:
                rec.log_scalars({"loss": 1.0}, step=step - 1)
    assert lv.read_run(tmp_path).scalars("gradient_norm").steps.tolist() == [1, 2, 3, 4, 5]


def test_a_step_that_is_set_after_watch_takes_the_first_weights_along(tmp_path):
    model = mlp()
    with lv.Recorder(tmp_path) as rec:
        watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        rec.step = 400
        loss_of(model, 0).backward()
        optimizer.step()
    assert lv.read_run(tmp_path).histograms("head/weight").steps.tolist() == [400, 401]


def test_the_log_has_come_as_far_as_a_checkpoint_when_that_is_saved(tmp_path):
    model = mlp()
    with lv.Recorder(tmp_path / "run") as rec:
        watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(30):
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            optimizer.step()
            rec.log_scalars({"loss": loss})
        torch.save(model.state_dict(), tmp_path / "checkpoint")
        run = lv.read_run(tmp_path / "run")
    assert run.scalars("loss").steps[-1] == run.statistic("gradient_peak").steps[-1] == 30

"""Runs with several optimizers, or with one that is replaced."""

import pytest
import torch
from torch import nn

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import assert_describes, loss_of, mlp, train

pytestmark = pytest.mark.slow


def train_and_log(model, optimizers, steps):
    for _ in range(steps):
        model.zero_grad()
        (loss := loss_of(model, 0)).backward()
        for optimizer in optimizers:
            optimizer.step()
        lv.log_scalars({"loss": loss})


def curves(run, prefix):
    return {name: run.scalars(name).values.tolist() for name in run.scalar_names() if name.startswith(prefix)}


@pytest.mark.parametrize("order", [1, -1])
def test_two_optimizers_without_names_have_a_rate_and_a_norm_each(tmp_path, order):
    model = mlp()
    optimizers = [
        torch.optim.SGD(model.hidden.parameters(), 0.5),
        torch.optim.SGD(model.head.parameters(), 0.25),
    ]
    with lv.Recorder(tmp_path):
        for optimizer in optimizers:
            watch(model, optimizer)
        train_and_log(model, optimizers[::order], 1)
        weights = {path: model.get_parameter(path).clone() for path in ("hidden.0.weight", "head.weight")}
        train_and_log(model, optimizers[::order], 2)
    run = lv.read_run(tmp_path)
    for path, weight in weights.items():
        assert_describes(run.histograms(path.replace(".", "/")), 1, weight)
    assert curves(run, "learning_rate") == {"learning_rate": [0.5] * 3, "learning_rate (2)": [0.25] * 3}
    assert run.scalars("gradient_norm (2)").values[0] == pytest.approx(
        run.statistic("gradient_norm", "head").values[0], rel=1e-5
    )
    assert run.scalars("loss").steps.tolist() == [1, 2, 3]


@pytest.mark.parametrize("first", ["same weights", "some of them", "other weights", "another model"])
def test_an_optimizer_that_is_watched_later_goes_on_counting(tmp_path, first):
    model = mlp()
    earlier = mlp() if first == "another model" else model
    parts = {"some of them": (model.head, model), "other weights": (model.head, model.hidden)}
    with lv.Recorder(tmp_path, "1 step"):
        for each, part, rate in zip(
            (earlier, model), parts.get(first, (earlier, model)), (0.5, 0.25), strict=True
        ):
            watch(each, optimizer := torch.optim.SGD(part.parameters(), rate))
            train_and_log(each, [optimizer], 3)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert run.histograms("head", kind="activations").count.tolist() == [24] * 6
    rates = list(curves(run, "learning_rate").values())
    assert rates == ([[0.5] * 3, [0.25] * 3] if "other" in first else [[0.5] * 3 + [0.25] * 3])


def test_optimizers_of_the_same_weights_take_turns(tmp_path):
    model = mlp()
    optimizers = [torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)]
    with lv.Recorder(tmp_path):
        for optimizer in optimizers:
            watch(model, optimizer)
        for optimizer in optimizers * 2:
            train_and_log(model, [optimizer], 2)
    assert lv.read_run(tmp_path).scalars("loss").steps.tolist() == list(range(1, 9))


def test_watching_twice_records_once(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with lv.Recorder(tmp_path):
        watch(model, optimizer)
        watch(model, optimizer)
        train(model, optimizer, 2)
    assert curves(lv.read_run(tmp_path), "learning_rate") == {"learning_rate": [0.5] * 2}


def test_one_optimizer_may_serve_two_watched_models(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with lv.Recorder(tmp_path, "1 step"):
        watch(model.hidden, optimizer, name="body")
        watch(model.head, optimizer, name="head")
        train(model, optimizer, 3)
    run = lv.read_run(tmp_path)
    for path in ("body/0/weight", "head/weight"):
        assert run.histograms(path, kind="updates").steps.tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", [None, "net"])
def test_a_warm_up_is_seen_under_a_name_too(tmp_path, name):
    model = nn.Sequential(nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 40)
    with lv.Recorder(tmp_path, "4 steps"):
        watch(model, optimizer, name=name)
        for _ in range(40):
            train_and_log(model, [optimizer], 1)
            warm_up.step()
    assert lv.diagnose(lv.read_run(tmp_path)) == []


def test_an_optimizer_without_hooks_is_recorded_like_any_other(read):
    class Foreign:
        """It is no `torch.optim.Optimizer`."""

        def __init__(self, weights):
            self.param_groups = [{"params": list(weights)}]

        def zero_grad(self):
            model.zero_grad()

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.1 * weight.grad

    model = mlp()
    optimizer = Foreign(model.parameters())
    watch(model, optimizer)
    train(model, optimizer, 3)
    run = read()
    assert vars(optimizer).keys() == {"param_groups"}
    assert_describes(run.histograms("head/weight"), 3, model.head.weight)
    assert run.histograms("head", kind="activations").steps.tolist() == [1, 2, 3]
    assert_describes(run.histograms("head/weight", kind="updates"), 3, -0.1 * model.head.weight.grad)


@pytest.mark.parametrize("logs", [True, False])
@pytest.mark.parametrize(("first", "second"), [("", ""), ("head", ""), ("", "head"), ("head", "hidden")])
def test_an_optimizer_that_takes_over_is_followed_unasked(tmp_path, first, second, logs):
    model = mlp()
    work = train_and_log if logs else lambda model, optimizers, steps: train(model, *optimizers, steps)
    with lv.Recorder(tmp_path, "1 step"):
        watch(model, earlier := torch.optim.SGD(model.get_submodule(first).parameters(), 0.5))
        work(model, [earlier], 3)
        if not logs:
            del earlier
        work(model, [torch.optim.SGD(model.get_submodule(second).parameters(), 0.25)], 3)
    run, steps = lv.read_run(tmp_path), [1, 2, 3, 4, 5, 6]
    assert (
        run.statistic("gradient_peak").steps.tolist()
        == run.statistic("gradient_norm").steps.tolist()
        == steps
    )
    assert not logs or run.scalars("loss").steps.tolist() == steps
    assert [rate for rates in curves(run, "learning_rate").values() for rate in rates] == [0.5] * 3 + [
        0.25
    ] * 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_optimizer_of_other_weights_shares_the_step_unasked(tmp_path, order):
    model = mlp()
    optimizers = [
        torch.optim.SGD(model.hidden.parameters(), 0.5),
        torch.optim.Adam(model.head.parameters(), 0.25),
    ]
    with lv.Recorder(tmp_path, "3 steps"):
        watch(model, optimizers[0])
        train_and_log(model, optimizers[::order], 3)
        weights = {
            path: model.get_parameter(path.replace("/", ".")).clone()
            for path in ("hidden/0/weight", "head/weight")
        }
        train_and_log(model, optimizers[::order], 21)
    run = lv.read_run(tmp_path)
    assert curves(run, "learning_rate") == {"learning_rate": [0.5] * 24, "learning_rate (2)": [0.25] * 24}
    assert (
        run.scalars("loss").steps.tolist() == run.statistic("gradient_peak").steps.tolist() == [*range(1, 25)]
    )
    for path, weight in weights.items():
        assert_describes(run.histograms(path), 3, weight)
        assert set(run.histograms(path, kind="updates").steps) >= set(range(3, 25, 3))
    assert "not-learning" not in [finding.rule for finding in lv.diagnose(run)]


def test_two_players_in_one_module_make_one_step_of_a_round(rec, read):
    model = nn.ModuleDict({"generator": nn.Linear(6, 4), "critic": nn.Linear(4, 1)})
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in model.items()}
    watch(model, optimizers["critic"])
    for _ in range(4):
        for name, sign in (("critic", 1), ("generator", -1)):
            optimizers[name].zero_grad()
            (loss := sign * model["critic"](model["generator"](torch.ones(2, 6))).mean()).backward()
            optimizers[name].step()
            rec.log_scalars({f"{name}_loss": loss})
    run = read()
    for name in ("critic_loss", "generator_loss", "gradient_norm", "gradient_norm (2)"):
        assert run.scalars(name).steps.tolist() == [1, 2, 3, 4]
    assert "stale-gradients" not in [finding.rule for finding in lv.diagnose(run)]


def test_an_update_that_raises_does_not_end_the_recording(rec, read):
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    model = mlp()
    watch(model, failing := Failing(model.parameters(), 0.1))
    with pytest.raises(KeyboardInterrupt):
        train(model, failing, 1)
    train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
    assert read().scalars("gradient_norm").steps.tolist() == [1, 2]

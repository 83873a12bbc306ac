import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tb_layerview as lv
from tb_layerview._core.marks import Skipped
from tb_layerview.torch import watch
from tests.torch.loops import assert_describes, batch, loss_of, marks_in, mlp, sgd, train

pytestmark = pytest.mark.slow


def test_all_four_kinds_match_an_unwatched_twin(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with lv.Recorder(tmp_path, histogram_freq="2 steps") as rec:
        watch(model, optimizer)
        train(model, optimizer, 5)
        assert rec.step == 5
    run = lv.read_run(tmp_path)

    twin = mlp()
    optimizer = torch.optim.Adam(twin.parameters())
    train(twin, optimizer, 3)
    before, outputs = copy.deepcopy(twin.state_dict()), {}
    for name, module in list(twin.named_modules())[1:]:
        module.register_forward_hook(lambda m, a, out, name=name: outputs.update({name: out.clone()}))
    train(twin, optimizer, 1, first=4)
    for name, output in outputs.items():
        assert_describes(run.histograms(name.replace(".", "/"), kind="activations"), 4, output)
    for name, weight in twin.named_parameters():
        path = name.replace(".", "/")
        assert_describes(run.histograms(path), 4, weight)
        assert_describes(run.histograms(path, kind="gradients"), 4, weight.grad)
        assert_describes(run.histograms(path, kind="updates"), 4, weight - before[name])
    norm = torch.cat([weight.grad.flatten() for weight in twin.parameters()]).norm().item()
    assert run.scalars("gradient_norm").steps.tolist() == [1, 2, 3, 4, 5]
    assert run.scalars("gradient_norm").values[3] == pytest.approx(norm, rel=1e-5)
    assert run.histograms("head/weight").steps.tolist() == [0, 2, 4, 5]
    assert run.histograms("hidden/1", kind="activations").min[0] < 0, "read after the in-place ReLU"

    train(twin, optimizer, 1, first=5)
    assert all(torch.equal(twin.state_dict()[name], value) for name, value in model.state_dict().items())


def test_the_tree_has_types_sizes_and_frozen_layers(read):
    model = mlp()
    model.hidden[0].requires_grad_(False)
    optimizer = sgd(model)
    watch(model, optimizer)
    train(model, optimizer, 1)
    run = read()
    assert [(layer.path, layer.type, layer.params) for layer in run.layers if layer.params][::3] == [
        ("hidden", "Sequential", 112 + 65),
        ("head", "Linear", 51),
    ]
    assert {layer.path for layer in run.layers if layer.trainable is False} == {"hidden/0"}
    assert "hidden/1/running_mean" in run.histogram_paths()
    assert run.histogram_paths(kind="updates") == [
        "hidden/1/weight",
        "hidden/1/bias",
        "head/weight",
        "head/bias",
    ]


def test_tied_weights_and_shared_modules_are_recorded_once(read):
    shared = nn.Linear(6, 6)
    model = nn.Sequential(shared, nn.Linear(6, 6), shared)
    model[1].weight = shared.weight
    optimizer = sgd(model)
    watch(model, optimizer)
    train(model, optimizer, 1)
    run = read()
    assert run.histogram_paths(kind="gradients") == ["0/weight", "0/bias", "1/bias"]
    assert run.histograms("1/weight").l2.tolist() == run.histograms("0/weight").l2.tolist()
    assert run.histograms("0", kind="activations").count.tolist() == [2 * 8 * 6]


def test_accumulation_counts_updates_and_pools_their_batches(read):
    model = nn.Sequential(nn.Linear(6, 3))
    optimizer = sgd(model)
    watch(model, optimizer)
    outputs = [model(batch(seed)[0] * (seed + 1)) for seed in range(3)]
    for output in outputs:
        output.square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    run = read()
    assert_describes(run.histograms("0", kind="activations"), 1, torch.cat(outputs))
    assert run.statistic("gradient_norm").values == pytest.approx([0.01], rel=1e-3)


@pytest.mark.parametrize(
    ("training", "gradients"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_passes_that_do_not_train_are_left_out(read, training, gradients):
    model = mlp()
    optimizer = sgd(model)
    watch(model, optimizer)
    with torch.set_grad_enabled(gradients):
        model.train(training)(batch(0, size=50)[0])
    train(model.train(), optimizer, 1)
    assert read().histograms("head", kind="activations").count.tolist() == [8 * 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_counts_once(read, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = (
                nn.Linear(6, 5),
                nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)),
            )

        def forward(self, x):
            return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    model = Model()
    optimizer = sgd(model)
    watch(model, optimizer)
    train(model, optimizer, 2)
    assert read().histograms("block/0", kind="activations").count.tolist() == [8 * 4] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_scaled_gradients_are_unscaled_and_skipped_updates_count(read, tmp_path, fused):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    watch(model, optimizer, scaler=scaler)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step)
        scaler.scale(loss * (1e6 if step == 2 else 1)).backward()
        expected = model.head.weight.grad / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
    run = read()
    gradients = run.histograms("head/weight", kind="gradients")
    assert gradients.steps.tolist() == [1, 3]
    assert_describes(gradients, 3, expected)
    assert run.scalars("gradient_norm").values == pytest.approx(
        run.statistic("gradient_norm").values, rel=1e-4
    )
    assert run.histograms("head", kind="activations").count.tolist() == [24, 24, 24]
    assert marks_in(tmp_path, Skipped) == [Skipped(2)]
    assert run.notes == []


def test_an_optimizer_with_a_closure_gives_the_first_gradient(read):
    model = nn.Sequential(nn.Linear(6, 3))
    optimizer, gradients = torch.optim.LBFGS(model.parameters(), max_iter=3), []

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, 0)
        loss.backward()
        gradients.append(model[0].weight.grad.clone())
        return loss

    watch(model, optimizer)
    optimizer.step(closure)
    run = read()
    assert len(gradients) > 1
    assert_describes(run.histograms("0/weight", kind="gradients"), 1, gradients[0])
    assert run.histograms("0", kind="activations").count.tolist() == [24]


def test_sparse_gradients_and_several_outputs(read):
    model = nn.ModuleDict({"embed": nn.Embedding(50, 4, sparse=True), "rnn": nn.LSTM(4, 5)})
    optimizer = sgd(model)
    watch(model, optimizer)
    output, (_, cell) = model["rnn"](model["embed"](torch.tensor([[1, 1], [2, 7]])))
    output.sum().backward()
    optimizer.step()
    run = read()
    assert_describes(
        run.histograms("embed/weight", kind="gradients"), 1, model["embed"].weight.grad.to_dense()
    )
    assert_describes(run.histograms("rnn", kind="activations"), 1, output)
    assert_describes(run.histograms("rnn/output_2", kind="activations"), 1, cell)


def test_dead_units_are_judged_by_channel(read):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.ReLU())
    model[0].bias.data = torch.tensor([-99.0, 99, 99, 99])
    optimizer = sgd(model)
    watch(model, optimizer)
    model(torch.randn(3, 2, 7)).sum().backward()
    optimizer.step()
    assert read().statistic("dead", path="1").values.tolist() == [0.25]


def test_a_lazy_module_has_step_0_before_its_first_update(read):
    model = nn.Sequential(nn.LazyLinear(3))
    optimizer = sgd(model)
    watch(model, optimizer)
    loss_of(model, 0).backward()
    before = model[0].weight.clone()
    optimizer.step()
    run = read()
    assert_describes(run.histograms("0/weight"), 0, before)
    assert run.histograms("0/weight", kind="updates").steps.tolist() == [1]


@pytest.mark.parametrize("first", ["generator", "critic"])
def test_two_models_share_the_steps_of_the_first(rec, read, first):
    models = {"generator": nn.Sequential(nn.Linear(6, 4)), "critic": nn.Sequential(nn.Linear(4, 1))}
    optimizers = {name: sgd(model) for name, model in models.items()}
    for name in sorted(models, key=lambda name: name != first):
        watch(models[name], optimizers[name], name=name)
    for step in (1, 2, 3):
        fake = models["generator"](batch(step)[0])
        optimizers["critic"].zero_grad()
        judged = [models["critic"](fake.detach()), models["critic"](torch.ones(8, 4))]
        (judged[0] - judged[1]).mean().backward()
        optimizers["critic"].step()
        optimizers["generator"].zero_grad()
        (-models["critic"](fake)).mean().backward()
        optimizers["generator"].step()
        assert rec.step == step
    run = read()
    assert {layer.path for layer in run.layers if "/" not in layer.path} == set(models)
    for name in models:
        assert run.histograms(f"{name}/0/weight", kind="updates").steps.tolist() == [1, 2, 3]
        assert_describes(run.histograms(f"{name}/0/weight"), 3, models[name][0].weight)
    assert_describes(run.histograms("critic/0", kind="activations"), 3, torch.cat(judged))
    assert_describes(run.histograms("generator/0", kind="activations"), 3, fake)


def test_a_model_that_updates_less_often_still_gets_snapshots(tmp_path):
    often, seldom = mlp(), mlp()
    optimizers = sgd(often), sgd(seldom)
    with lv.Recorder(tmp_path, histogram_freq="4 steps"):
        watch(often, optimizers[0], name="often")
        watch(seldom, optimizers[1], name="seldom")
        for _ in range(3):
            train(often, optimizers[0], 3)
            train(seldom, optimizers[1], 1)
    assert lv.read_run(tmp_path).histograms("seldom/head/bias", kind="gradients").steps.tolist() == [6, 9]


def test_without_an_optimizer_the_recorders_step_is_followed(rec, read):
    model = mlp()
    optimizer = sgd(model)
    watch(model)
    for step in (1, 2):
        train(model, optimizer, 1)
        rec.step = step
    run = read()
    assert run.histograms("head/weight").steps.tolist() == [0, 1, 2]
    assert run.histograms("head", kind="activations").steps.tolist() == [1, 2]
    assert all("no optimizer" in note.reason for note in run.notes) and run.notes


def test_kinds_and_globs_select(read):
    model = mlp()
    optimizer = sgd(model)
    watch(model, optimizer, kinds=["updates", "activations"], include="hidden", exclude=["*/[13]"])
    train(model, optimizer, 1)
    run = read()
    assert run.histogram_paths() == run.histogram_paths(kind="gradients") == []
    assert run.histogram_paths(kind="updates") == ["hidden/0/weight", "hidden/0/bias"]
    assert run.histogram_paths(kind="activations") == ["hidden", "hidden/0", "hidden/2"]


def test_a_users_own_scalar_wins(rec, read):
    model = mlp()
    optimizer = sgd(model)
    watch(model, optimizer)
    for _ in range(2):
        train(model, optimizer, 1)
        rec.log_scalars({"gradient_norm": -1.0})
    run = read()
    assert run.scalars("gradient_norm").values.tolist() == [-1, -1]
    assert run.scalars("learning_rate").values == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("compiled", [False, True])
def test_training_in_evaluation_mode_has_activations_and_a_note(read, compiled):
    torch.compiler.reset()
    model = mlp().eval()
    optimizer = sgd(model)
    watch(model, optimizer)
    train(torch.compile(model, backend="eager") if compiled else model, optimizer, 2)
    run = read()
    assert run.histograms("head", kind="activations").count.tolist() == [24, 24]
    assert ["evaluation mode" in note.reason for note in run.notes] == [True]


@pytest.mark.parametrize("after", ["nothing", "freed", "zeroed", "zeroed through data", "accumulated"])
def test_the_run_ends_with_gradients_only_if_they_are_the_last_updates(tmp_path, after):
    model = mlp()
    optimizer = sgd(model)
    with lv.Recorder(tmp_path, histogram_freq="2 steps"):
        watch(model, optimizer)
        train(model, optimizer, 3)
        if after in ("freed", "zeroed"):
            optimizer.zero_grad(set_to_none=after == "freed")
        elif after == "zeroed through data":
            model.head.weight.grad.data.zero_()
        elif after == "accumulated":
            loss_of(model, 9).backward()
    steps = lv.read_run(tmp_path).histograms("head/weight", kind="gradients").steps
    assert steps.tolist() == ([2, 3] if after == "nothing" else [2])


@pytest.mark.parametrize("pattern", ["hidden.0", "net.hidden.0", "net/hidden/0", "_orig_mod.hidden.0.*"])
def test_a_pattern_may_be_spelt_as_pytorch_prints_it(read, pattern):
    watch(torch.compile(mlp(), backend="eager"), name="net", include=pattern)
    assert read().histogram_paths() == ["net/hidden/0/weight", "net/hidden/0/bias"]


def test_complex_weights_have_gradients_and_updates(read):
    model = nn.Sequential(nn.Linear(2, 3, dtype=torch.complex64))
    optimizer = sgd(model)
    watch(model, optimizer)
    model(torch.randn(4, 2, dtype=torch.complex64)).abs().sum().backward()
    optimizer.step()
    run, gradient = read(), torch.view_as_real(model[0].weight.grad)
    assert_describes(run.histograms("0/weight", kind="gradients"), 1, gradient)
    assert_describes(run.histograms("0/weight", kind="updates"), 1, -0.1 * gradient)
    assert run.histograms("0", kind="activations").count.tolist() == [24]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_weight_that_the_loop_changes_is_measured_again(rec, read, dtype):
    teacher = nn.Sequential(nn.Linear(64, 64, dtype=dtype)).requires_grad_(False)
    watch(teacher)
    teacher[0].weight.data[5, 7] = 9
    rec.step = 1
    assert read().histograms("0/weight").max.tolist() == [pytest.approx(0.125, abs=0.01), 9]

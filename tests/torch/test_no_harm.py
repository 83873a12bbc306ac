"""Valid PyTorch programs that hooks could change or stop."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import assert_describes, batch, loss_of, mlp, sgd, train

pytestmark = pytest.mark.slow


class Scaled(nn.Module):
    """It uses the operators that measuring an output does."""

    def __init__(self):
        super().__init__()
        self.first, self.relu, self.last = nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)

    def forward(self, x):
        hidden = self.relu(self.first(x))
        return self.last(hidden / (1 + hidden.sum()) * (hidden <= 0).sum(0)).clone()


def assert_unharmed(log_dir, loss, make=Scaled, wrap=lambda optimizer: optimizer, **options):
    """`loss(model, x, step)` is trained on for six steps, with and without `watch`."""

    def weights(watched):
        torch.manual_seed(0)
        model = make()
        optimizer = wrap(sgd(model))
        with lv.Recorder(log_dir, "2 steps") if watched else contextlib.nullcontext():
            if watched:
                watch(model, optimizer, **options)
            for step in range(1, 7):
                optimizer.zero_grad()
                loss(model, batch(step)[0], step).backward()
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)
    run = lv.read_run(log_dir)
    assert run.scalars("gradient_norm").steps.tolist() == [1, 2, 3, 4, 5, 6]
    return run


def selectively(model, x, step):
    def policy(context, operator, *args, **kwargs):
        again = operator is torch.ops.aten.relu.default
        return (
            checkpoint.CheckpointPolicy.PREFER_RECOMPUTE if again else checkpoint.CheckpointPolicy.MUST_SAVE
        )

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts).square().mean()


def test_selective_checkpointing_keeps_its_gradients_on_snapshots_too(tmp_path):
    run = assert_unharmed(tmp_path, selectively)
    assert run.histograms("relu", kind="activations").count.tolist() == [40] * 3


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_checkpoint_of_the_whole_model_still_compiles(tmp_path, fullgraph):
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=fullgraph)
    def loss(model, x):
        return checkpoint.checkpoint(model, x, use_reentrant=False).square().mean()

    assert_unharmed(tmp_path, lambda model, x, step: loss(model, x))


def with_plain_loss(transform):
    def loss(model, x, step):
        extra = transform(model, x)
        return model(x).square().mean() + (extra.square().mean() if torch.is_tensor(extra) else 0)

    return loss


jacobian = functools.partial(torch.autograd.functional.jacobian, vectorize=True)
TRANSFORMS = {
    "vectorized jacobian": lambda model, x: jacobian(model, x[:2], create_graph=True),
    "forward-mode jacobian": lambda model, x: jacobian(model, x[:2], strategy="forward-mode"),
    "vmap": lambda model, x: torch.vmap(model)(x[:, None]),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x[:2]),
    "make_fx": lambda model, x: make_fx(model)(x)(x),
    "fake make_fx": lambda model, x: make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "script": lambda model, x: torch.jit.script(model)(x),
    "script of a parent": lambda model, x: torch.jit.script(nn.Sequential(model))(x),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x),
    "symbolic trace": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_model_may_be_transformed_in_mid_run(tmp_path, name):
    run = assert_unharmed(tmp_path, with_plain_loss(TRANSFORMS[name]))
    assert run.histograms("last", kind="activations").steps.tolist() == [2, 4, 6]


@pytest.mark.parametrize("name", ["make_fx", "export", "strict export"])
def test_a_traced_graph_holds_nothing_of_ours(tmp_path, name):
    def graph():
        x = batch(0)[0]
        traced = make_fx(model)(x) if name == "make_fx" else TRANSFORMS[name](model, x)
        return [str(node.target) for node in traced.graph.nodes]

    model = Scaled()
    expected = graph()
    with lv.Recorder(tmp_path, "1 step"):
        watch(model, sgd(model))
        assert graph() == expected


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


def test_a_plain_step_adds_no_operator_to_either_pass(tmp_path, monkeypatch):
    def operators():
        optimizer.zero_grad()
        with Operators() as mode:
            loss = loss_of(model, 0)
            torch.autograd.grad(loss, list(model.parameters()))
        return mode.seen

    monkeypatch.setattr("tb_layerview.torch._internals.outside_modes", contextlib.nullcontext)
    model = mlp()
    optimizer = sgd(model)
    expected = operators()
    with lv.Recorder(tmp_path, "100 steps"):
        watch(model, optimizer)
        train(model, optimizer, 3)  # These have their set-up inspected.
        assert operators() == expected


class Lookahead(torch.optim.Optimizer):
    """Every second update ends halfway back at the weights of the one before."""

    def __init__(self, base, *, initialized=True):
        if initialized:
            super().__init__(base.param_groups, base.defaults)
        self.base, self.param_groups, self.defaults, self.count = base, base.param_groups, base.defaults, 0
        self.slow = [weight.detach().clone() for weight in self.param_groups[0]["params"]]

    def zero_grad(self):
        self.base.zero_grad()

    @torch.no_grad()
    def step(self):
        self.base.step()
        self.count += 1
        for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                weight.copy_(slow.lerp_(weight, 0.5))


class Uninitialized(Lookahead):
    step = Lookahead.step

    def __init__(self, base):
        super().__init__(base, initialized=False)


class Foreign:
    """It is no Optimizer at all."""

    def __init__(self, optimizer):
        self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad
        self.step = lambda: optimizer.step()


@pytest.mark.parametrize("wrap", [Lookahead, Uninitialized, Foreign])
def test_an_optimizer_that_wraps_another_makes_one_step_an_update(tmp_path, wrap):
    assert_unharmed(tmp_path, with_plain_loss(lambda model, x: None), wrap=wrap)


def test_a_wrappers_own_change_is_part_of_the_update(tmp_path):
    model = mlp()
    optimizer = Lookahead(sgd(model))
    with lv.Recorder(tmp_path, "2 steps"):
        watch(model, optimizer)
        train(model, optimizer, 1)
        before = model.head.weight.detach().clone()
        train(model, optimizer, 1, first=2)
    assert_describes(
        lv.read_run(tmp_path).histograms("head/weight", kind="updates"), 2, model.head.weight - before
    )


def test_pytorchs_own_functions_are_put_back(tmp_path):
    def functions():
        return [*vars(nn.utils.clip_grad).values(), *vars(torch.jit._recursive).values()]

    model, before = mlp(), functions()
    with lv.Recorder(tmp_path):
        handles = [watch(model, sgd(model), name=name) for name in "ab"]
        handles[0].remove()
        assert functions() != before
    assert functions() == before


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_outputs_and_gradients_may_be_dtensors(tmp_path, mesh):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def make():
        plan = {
            "0": ColwiseParallel(use_local_output=False),
            "2": RowwiseParallel(input_layouts=Shard(-1), use_local_output=False),
        }
        return parallelize_module(nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3)), mesh, plan)

    run = assert_unharmed(tmp_path, lambda model, x, step: model(x).square().mean(), make)
    assert run.histograms("1", kind="activations").count.tolist() == [32] * 3

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import loss_of, mlp, sgd, train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def record(log_dir, arrange):
    model = mlp()
    optimizer = sgd(model)
    with lv.Recorder(log_dir, histogram_freq="2 steps"):
        train(arrange(model, optimizer), optimizer, 8)
    return lv.read_run(log_dir)


@pytest.mark.parametrize("order", ["watch first", "compile first"])
def test_a_compiled_model_gives_the_eager_numbers_from_two_graphs(tmp_path, order):
    counter = CompileCounterWithBackend("aot_eager")

    def compiled(model, optimizer):
        if order == "watch first":
            watch(model, optimizer)
        wrapped = torch.compile(model, backend=counter, fullgraph=True)
        if order == "compile first":
            watch(wrapped, optimizer)
        return wrapped

    run = record(tmp_path / "compiled", compiled)
    eager = record(tmp_path / "eager", lambda model, optimizer: watch(model, optimizer) and model)
    assert counter.frame_count == 2
    for kind in ("weights", "gradients", "updates", "activations"):
        assert run.histogram_paths(kind=kind) == eager.histogram_paths(kind=kind) != []
        for path in run.histogram_paths(kind=kind):
            found, expected = run.histograms(path, kind=kind), eager.histograms(path, kind=kind)
            assert found.count.tolist() == expected.count.tolist()
            assert found.l2 == pytest.approx(expected.l2, rel=1e-4, abs=1e-6)


def test_blocks_compiled_one_by_one_share_their_graphs(tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(6, 6)

        def forward(self, x):
            return x + self.dense(x)

    counter = CompileCounterWithBackend("eager")
    model = nn.Sequential(nn.Linear(6, 6), *(Block() for _ in range(10)))
    for block in model[1:]:
        block.compile(backend=counter)
    optimizer = sgd(model)
    with lv.Recorder(tmp_path, histogram_freq="2 steps"):
        watch(model, optimizer)
        train(model, optimizer, 4)
    run = lv.read_run(tmp_path)
    assert counter.frame_count == 2
    for i in range(1, 11):
        assert run.histograms(f"{i}/dense", kind="activations").count.tolist() == [48, 48]


def test_a_whole_compiled_step_can_log(tmp_path):
    model = mlp()
    optimizer, counter = sgd(model), CompileCounterWithBackend("eager")

    @torch.compile(backend=counter)
    def step():
        optimizer.zero_grad()
        loss = loss_of(model, 0)
        loss.backward()
        optimizer.step()
        lv.log_scalars({"loss": loss})

    with lv.Recorder(tmp_path, histogram_freq="2 steps"):
        watch(model, optimizer)
        counts = [step() or counter.frame_count for _ in range(8)]
    run = lv.read_run(tmp_path)
    assert counts[2] == counts[-1]
    assert run.scalars("loss").steps.tolist() == list(range(1, 9))
    assert run.histograms("head", kind="activations").steps.tolist() == [2, 4, 6, 8]


def test_a_graph_made_before_watching_is_explained(tmp_path):
    def warmed(model, optimizer):
        def forward(x):
            return model(x)

        wrapped = torch.compile(forward, backend="eager")
        loss_of(wrapped, 0)
        watch(model, optimizer)
        return wrapped

    run = record(tmp_path, warmed)
    assert run.histogram_paths(kind="activations") == []
    assert ["torch.compiler.reset()" in note.reason for note in run.notes] == [True]

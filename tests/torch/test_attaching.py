"""What `watch` takes, and what it leaves behind."""

import copy
import io
import pickle

import pytest
import torch

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import loss_of, mlp, sgd, train

pytestmark = pytest.mark.slow


def traces(model, optimizer, scaler):
    owners = [*model.modules(), optimizer, scaler]
    tables = [{k: len(v) if "hook" in k and v else 0 for k, v in vars(owner).items()} for owner in owners]
    return tables, [len(parameter._backward_hooks or ()) for parameter in model.parameters()]


@pytest.mark.parametrize("end", ["remove", "close"])
def test_no_hook_is_left(rec, end):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    before = traces(model, optimizer, scaler)
    handle = watch(model, optimizer, scaler=scaler)
    train(model, optimizer, 1)
    assert traces(model, optimizer, scaler) != before
    handle.remove() if end == "remove" else rec.close()
    assert traces(model, optimizer, scaler) == before
    train(model, optimizer, 1)
    handle.remove()
    assert rec.step == 1


def test_copies_and_pickles_carry_no_trace(read):
    model = mlp()
    optimizer = sgd(model)
    watch(model, optimizer)
    torch.save(model, saved := io.BytesIO())
    assert b"layerview" not in saved.getvalue() + pickle.dumps(optimizer)
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save  # A pool of processes may be handed it.
    twin = copy.deepcopy(model)
    assert traces(twin, optimizer, optimizer)[0][:-2] == traces(mlp(), optimizer, optimizer)[0][:-2]
    loss_of(twin, 0).backward()
    train(model, optimizer, 1)
    assert read().histograms("head", kind="activations").count.tolist() == [24]


def test_a_scripted_model_gives_all_but_activations(read):
    model = torch.jit.script(mlp())
    optimizer = sgd(model)
    with pytest.warns(lv.LayerViewWarning, match="TorchScript"):
        watch(model, optimizer)
    train(model, optimizer, 1)
    assert "head/weight" in read().histogram_paths(kind="updates")


def test_watching_needs_a_recorder():
    with pytest.raises(lv.LayerViewError, match="active recorder"):
        watch(mlp())


@pytest.mark.parametrize("argument", ["model", "optimizer", "scaler", "kinds", "name", "include"])
def test_a_wrong_argument_is_named(rec, argument):
    with pytest.raises(lv.LayerViewError, match=argument):
        watch(**{"model": mlp(), argument: 3})

"""Gradient norms from before the loop clips them."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import tb_layerview as lv
from tb_layerview.torch import watch
from tests.torch.loops import loss_of, mlp, sgd

pytestmark = pytest.mark.slow

CLIPPERS = {
    "by norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "without effect": lambda model: clip_grad_norm_(model.parameters(), 1e9),
    "by value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "part by part": lambda model: [clip_grad_norm_(part.parameters(), 0.1) for part in model],
}


def norm(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()]).norm().item()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clipper", CLIPPERS)
def test_the_norms_before_and_after_clipping_are_both_kept(tmp_path, clipper, scaled):
    model, before, head, after = mlp(), [], [], []
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=scaled)
    with lv.Recorder(tmp_path, None):
        watch(model, optimizer)
        for step in range(4):
            optimizer.zero_grad()
            for part in range(2):
                scaler.scale(loss_of(model, 2 * step + part)).backward()
            scaler.unscale_(optimizer)
            before.append(norm(model))
            head.append(norm(model.head))
            CLIPPERS[clipper](model)
            after.append(norm(model))
            scaler.step(optimizer)
            scaler.update()
    run = lv.read_run(tmp_path)
    assert run.scalars("unclipped_gradient_norm").values == pytest.approx(before, rel=1e-5)
    assert run.scalars("gradient_norm").values == pytest.approx(after, rel=1e-5)
    assert run.statistic("gradient_peak", "head").values == pytest.approx(head, rel=1e-5)


def test_clipping_another_model_or_only_taking_a_norm_is_no_clipping(tmp_path):
    model, other = mlp(), mlp()
    optimizer = sgd(model)
    with lv.Recorder(tmp_path, None):
        watch(model, optimizer)
        (loss_of(model, 0) + loss_of(other, 0)).backward()
        clip_grad_norm_(other.parameters(), 0.1)
        torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        optimizer.step()
    assert "unclipped_gradient_norm" not in lv.read_run(tmp_path).scalar_names()


def test_clipping_still_compiles_into_one_graph(tmp_path):
    torch.compiler.reset()
    model = mlp()
    optimizer, clip = sgd(model), torch.compile(CLIPPERS["by norm"], backend="eager", fullgraph=True)
    with lv.Recorder(tmp_path, None):
        watch(model, optimizer)
        loss_of(model, 0).backward()
        clip(model)
        optimizer.step()
    assert lv.read_run(tmp_path).scalars("gradient_norm").values == pytest.approx([0.1], rel=1e-4)

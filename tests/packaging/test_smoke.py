"""The main job from end to end. `make oldest` runs it on the oldest supported releases."""

import numpy as np
import pytest

import tb_layerview as lv
from tests.keras.models import assert_snapshot, data, fit, mlp, sgd_by_hand
from tests.serving import LOADERS, eventually, tensorboard

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("loader", LOADERS)
def test_a_keras_run_is_true_and_tensorboard_serves_it(tmp_path, loader):
    model = mlp(metrics=["mae"])
    truth = sgd_by_hand(model.get_weights(), *data())

    run = fit(model, tmp_path / "run", fitting={"validation_data": data(1)})

    np.testing.assert_allclose(run.scalars("mae").values, [step["mae"] for step in truth], rtol=1e-4)
    for kind in ("weights", "gradients", "updates", "activations"):
        for path, expected in truth[4][kind].items():
            assert_snapshot(run, path, kind, 5, expected)
    assert run.notes == []
    with tensorboard(tmp_path, loader=loader) as board:
        assert "hidden/kernel" in str(eventually(lambda: board.get("histograms", run="run", path="hidden")))


def test_a_watched_pytorch_loop_is_true(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with lv.Recorder(tmp_path, histogram_freq="1 step"):
        lv.torch.watch(model, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.from_numpy(data()[0])).square().mean().backward()
            optimizer.step()

    run = lv.read_run(tmp_path)
    assert_snapshot(run, "0/weight", "gradients", 3, model[0].weight.grad.numpy())
    assert run.histogram_paths(kind="activations") == ["0", "1", "2"]

"""Whatever is done to a model in mid-run, it trains as if unwatched and is recorded whole."""

import random

import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._core import patches
from tests.contract.job import BATCH, Job, sees_layers
from tests.contract.test_no_harm import assert_same

pytestmark = pytest.mark.slow

STEPS = 14


@pytest.mark.parametrize(("seed", "frequency"), [(0, "1 step"), (1, "auto"), (2, "1 step")])
def test_the_weights_are_the_twins_and_each_step_has_one_point(framework, tmp_path, seed, frequency):
    rng, meddling = random.Random(seed), {}
    for act in rng.sample(2 * sorted(framework.MEDDLING), 2 * len(framework.MEDDLING)):
        meddling.setdefault(rng.randint(2, STEPS), []).append(act)
    job = Job(STEPS, stochastic=True, meddling=meddling, options={"histogram_freq": frequency})
    weights = framework.train(job, tmp_path / "run")
    assert patches.in_place() == []
    assert_same(weights, framework.train(job))

    (run,) = lv.read_runs(tmp_path / "run").values()
    steps = list(range(1, STEPS + 1))
    for name in ("loss", "gradient_norm", "learning_rate"):
        assert run.scalars(name).steps.tolist() == steps, name
    assert run.statistic("gradient_peak", "out").steps.tolist() == steps
    assert run.notes == []
    if frequency == "1 step":
        kernel = run.histograms(f"out/{framework.KERNEL}")
        assert kernel.steps.tolist() == [0, *steps]
        assert kernel.l2[-1] == pytest.approx(np.linalg.norm(weights[f"out/{framework.KERNEL}"]), rel=1e-4)
        assert run.statistic("gradient_norm").values == pytest.approx(
            run.scalars("gradient_norm").values, 1e-4
        )
        assert (
            not sees_layers(framework)
            or run.histograms("out", kind="activations").count.tolist() == [BATCH] * STEPS
        )

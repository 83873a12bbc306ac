"""Which run and which step an update belongs to."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
import pytest

import tb_layerview as lv

pytestmark = pytest.mark.slow


def train(numbers, *, inside, optimizer=None, bad=None, pause=lambda: None):
    """With `numbers` as the loop's own steps, or None for each."""
    optimizer = lv.optax.watch(optimizer or optax.sgd(1e-6))

    @jax.jit
    def step(params, state, number, factor):
        loss, gradients = jax.value_and_grad(lambda p: factor * sum(map(jnp.sum, jax.tree.leaves(p))))(params)
        if inside:
            lv.log_scalars({"loss": loss}, step=number)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = {"a": {"kernel": jnp.ones(3)}, "b": {"kernel": jnp.ones(2)}}
    state = optimizer.init(params)
    for i, number in enumerate(numbers):
        pause()
        params, state, loss = step(params, state, number, 100.0 if i == bad else 1.0)
        if not inside:
            lv.log_scalars({"loss": loss}, step=number)


def peak(series):
    return int(series.steps[series.values.argmax()])


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("numbers", [range(21, 41), range(20)], ids=str)
def test_the_layers_take_the_loops_own_steps_after_a_resume(tmp_path, numbers, inside):
    for own in (range(1, 31), numbers):
        with lv.Recorder(tmp_path, resume="always"):
            train(own, inside=inside, bad=12 if own is numbers else None)
    run = lv.read_run(tmp_path)
    assert peak(run.scalars("loss")) == peak(run.statistic("gradient_peak")) == numbers[12]
    assert run.scalars("gradient_norm").steps.tolist() == run.scalars("loss").steps.tolist()


@pytest.mark.parametrize("inside", [True, False])
def test_accumulated_losses_lie_on_their_updates_step(tmp_path, inside):
    with lv.Recorder(tmp_path):
        train([None] * 12, inside=inside, optimizer=optax.MultiSteps(optax.sgd(1e-6), 4), bad=5)
    run = lv.read_run(tmp_path)
    assert run.scalars("loss").steps.tolist() == [1] * 4 + [2] * 4 + [3] * 4
    assert peak(run.scalars("gradient_norm")) == 2


def test_accumulation_under_a_mask_gives_the_accumulated_gradient(tmp_path):
    groups = {name: optax.MultiSteps(optax.sgd(1e-6), 2).gradient_transformation() for name in "ab"}
    with lv.Recorder(tmp_path):
        train([None] * 2, inside=True, optimizer=optax.multi_transform(groups, {"a": "a", "b": "b"}), bad=0)
    assert lv.read_run(tmp_path).scalars("gradient_norm").values == pytest.approx([50.5 * 5**0.5])


def test_each_thread_records_to_its_own_recorder(tmp_path):
    together = threading.Barrier(2)

    def trial(first):
        with lv.Recorder(tmp_path / str(first)):
            train(range(first, first + 10), inside=True, pause=together.wait)
            together.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trial, [1, 101]))
    for first in (1, 101):
        run, steps = lv.read_run(tmp_path / str(first)), list(range(first, first + 10))
        assert run.scalars("loss").steps.tolist() == run.scalars("gradient_norm").steps.tolist() == steps

"""A failed step is never applied twice, and a second trace repeats no random draws."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerview as lv
from tb_layerview.keras import LayerView
from tests.keras.models import BACKEND, BATCH, MODES, data, fit, mlp, sgd_by_hand

pytestmark = pytest.mark.slow

HOST_CALLS_WORK = [mode for mode in MODES if mode not in ("xla", "compiled")]


class Failure:
    """Runs out of memory while a step runs, at the call with this number."""

    def __init__(self, at):
        self.at, self.calls = at, 0

    def on_host(self, value):
        self.calls += 1
        if self.calls == self.at:
            raise MemoryError("out of memory")
        return np.zeros((), "float32")

    def after(self, tensor):
        """Zero, once `tensor` is there."""
        if BACKEND == "torch":
            return float(self.on_host(tensor))
        if BACKEND == "jax":
            import jax

            zero = jax.ShapeDtypeStruct((), "float32")
            return jax.pure_callback(self.on_host, zero, jax.lax.stop_gradient(tensor))
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(self.on_host, [tf.stop_gradient(tensor)], tf.float32), ())


def failing_at(step, before=(), **compile_arguments):
    """A model whose forward pass fails once, and the callback that tells it when."""
    failure = Failure(None)
    fails = layers.Lambda(lambda x: x + failure.after(x), output_shape=lambda shape: shape)
    model = keras.Sequential([keras.Input((4,)), *before, fails, *mlp().layers])
    model.compile(keras.optimizers.SGD(0.1), "mse", **compile_arguments)
    model.evaluate(*data(1), batch_size=BATCH, verbose=0)

    def arm(batch, logs):
        if batch + 1 == step:
            failure.at = failure.calls + 1

    return model, keras.callbacks.LambdaCallback(
        on_train_batch_begin=arm, on_train_batch_end=lambda batch, logs: None
    )


@pytest.mark.parametrize("mode", HOST_CALLS_WORK)
def test_a_snapshot_step_that_runs_out_of_memory_before_any_change_falls_back(tmp_path, mode):
    model, arm = failing_at(4, **MODES[mode])
    truth = sgd_by_hand(model.get_weights(), *data())
    with pytest.warns(lv.LayerViewWarning, match="Gradients and activations are not recorded") as caught:
        run = fit(model, tmp_path, histogram_freq="2 steps", before=[arm])
    assert sum(each.category is lv.LayerViewWarning for each in caught) == 1
    np.testing.assert_allclose(run.scalars("loss").values, [step["loss"] for step in truth], rtol=1e-4)
    np.testing.assert_allclose(model.get_weights()[0], truth[-1]["weights"]["hidden/kernel"], atol=1e-5)
    assert int(model.optimizer.iterations) == 6
    assert run.scalars("loss", view="epoch").values == pytest.approx(run.scalars("loss").values.mean())
    assert run.histograms("out", kind="activations").steps.tolist() == [2]
    assert run.histograms("out/bias", kind="updates").steps.tolist() == [2, 4, 6]


@pytest.mark.parametrize("mode", HOST_CALLS_WORK)
@pytest.mark.filterwarnings("ignore::tb_layerview.LayerViewWarning")
def test_moving_statistics_are_never_updated_twice_for_one_batch(tmp_path, mode):
    norm = layers.BatchNormalization(momentum=0.5)
    model, arm = failing_at(4, [norm], **MODES[mode])
    x, y = data()
    means = [np.zeros(4)]
    for rows in x.reshape(-1, BATCH, 4):
        means.append((means[-1] + rows.mean(0)) / 2)
    with contextlib.suppress(Exception):
        fit(model, tmp_path, x, y, histogram_freq="2 steps", before=[arm])
    # Either the error was the user's, or the step had changed nothing and training went on.
    updates = int(model.optimizer.iterations)
    assert updates in (3, 4, 6)  # A graph may have counted the step that failed.
    allowed = means[6:] if updates == 6 else means[3:5]
    assert any(np.allclose(norm.moving_mean.numpy(), mean, atol=1e-6) for mean in allowed)


@pytest.mark.parametrize("mode", HOST_CALLS_WORK)
@pytest.mark.filterwarnings("ignore::tb_layerview.LayerViewWarning")
def test_the_error_of_a_plain_step_is_the_users(tmp_path, mode):
    model, arm = failing_at(3, **MODES[mode])
    with pytest.raises(Exception, match="out of memory"):
        fit(model, tmp_path, histogram_freq="2 steps", before=[arm])
    assert lv.read_run(tmp_path).scalars("loss").steps.tolist() == [1, 2]


@pytest.mark.parametrize("length", ["known", "unknown"])
def test_the_last_step_is_a_snapshot_of_all_kinds_where_it_is_known(tmp_path, length):
    x, y = data(5)
    batches = ((x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH))
    given = (x, y) if length == "known" else (batches, None)
    run = fit(mlp(), tmp_path, *given, histogram_freq="3 steps")
    assert run.histograms("out/bias").steps.tolist() == [0, 3, 5]
    for path, kind in (("out/bias", "gradients"), ("out/bias", "updates"), ("out", "activations")):
        assert run.histograms(path, kind=kind).steps.tolist() == ([3, 5] if length == "known" else [3])


def test_a_fixed_loss_scale_skips_nothing_so_its_overflow_is_a_fault(tmp_path):
    x, y = data()
    y[2 * BATCH] = 1e12
    run = fit(mlp(keras.optimizers.SGD(0.1, loss_scale_factor=1e30)), tmp_path, x, y, histogram_freq=None)
    assert [(finding.rule, finding.step) for finding in lv.diagnose(run)][:1] == [("non-finite", 3)]


if BACKEND != "jax":  # There a step's state is a value, and one that fails has changed none.

    @pytest.mark.parametrize("mode", HOST_CALLS_WORK)
    def test_a_step_that_fails_after_its_update_is_not_run_again(tmp_path, mode):
        failure = Failure(4)

        class Failing(keras.Sequential):
            def train_step(self, batch):
                logs = super().train_step(batch)
                return {"loss": logs["loss"] + failure.after(self.weights[0] + 0)}

        model = Failing([keras.Input((4,)), *mlp().layers])
        model.compile(keras.optimizers.SGD(0.1), "mse", **MODES[mode])
        truth = sgd_by_hand(model.get_weights(), *data())
        with pytest.raises(Exception, match="out of memory"):
            fit(model, tmp_path, histogram_freq="2 steps")
        np.testing.assert_allclose(model.get_weights()[0], truth[3]["weights"]["hidden/kernel"], atol=1e-5)


if BACKEND == "tensorflow":
    import tensorflow as tf

    def noisy(draws, seed):
        def sample(x):
            noise = tf.random.normal((), seed=seed)
            tf.numpy_function(lambda value: draws.append(float(value)), [noise], [], stateful=True)
            return x + noise

        model = keras.Sequential([keras.Input((4,)), layers.Lambda(sample, output_shape=(4,)), *mlp().layers])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    @pytest.mark.parametrize("seed", [None, 7])
    @pytest.mark.parametrize("first", ["watched", "unwatched"])
    def test_no_trace_repeats_the_draws_of_another(tmp_path, seed, first):
        draws = []
        model, (x, y) = noisy(draws, seed), data()
        for watched in (first == "watched", True):
            callbacks = [LayerView(tmp_path, histogram_freq="2 steps")] * watched
            model.fit(
                x, y, batch_size=BATCH, validation_data=(x, y), epochs=2, callbacks=callbacks, verbose=0
            )
        training = [draw for i, draw in enumerate(draws) if i // 6 % 2 == 0]
        validation = [draw for i, draw in enumerate(draws) if i // 6 % 2]
        assert len(set(training)) == len(set(validation)) == 24

    def test_without_snapshots_the_draws_are_those_of_an_unwatched_run(tmp_path):
        watched, plain = [], []
        fit(noisy(watched, None), tmp_path, histogram_freq=None)
        noisy(plain, None).fit(*data(), batch_size=BATCH, verbose=0)
        assert watched == plain != []

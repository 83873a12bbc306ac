"""A failed step is never applied twice, and a step is traced so that it computes what Keras's would."""

import contextlib
import functools
import random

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


class Noise(layers.Layer):
    """Adds what `draw` gives, which may count the layer's calls."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.calls, self.generator = draw, 0, np.random.default_rng(3)

    def call(self, x):
        return self.draw(self, x)


class Unbuilt(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def call(self, x):
        for layer in self.body:
            x = layer(x)
        return x


def in_python(layer, x):
    layer.calls += 1
    return x + 0.1 * (layer.calls + random.random() + np.random.rand() + layer.generator.random())


def trained(draw, watchers, *, built=True, meddle=None, **compile_arguments):
    """All that fits with these callbacks leave behind. The last batch is short."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    body = [layers.Dense(3, name="hidden"), Noise(draw), layers.Dropout(0.2), layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((4,)), *body]) if built else Unbuilt(body)
    model.compile(keras.optimizers.SGD(0.02, 0.5), "mse", metrics=["mae"], **compile_arguments)
    x, y = (rows[:-3] for rows in data(5))
    meddler = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: meddle and meddle(model))
    found = []
    for watcher in watchers:
        options = {
            "batch_size": BATCH,
            "validation_data": (x, y),
            "epochs": 2,
            "shuffle": False,
            "verbose": 0,
        }
        found += model.fit(
            x, y, callbacks=[meddler, watcher][: 2 if watcher else 1], **options
        ).history.values()
    return np.concatenate([*found, *map(np.ravel, model.get_weights()), [random.random(), np.random.rand()]])


@functools.cache
def unwatched(draw, fits, **options):
    return trained(draw, [None] * fits, **options)


def assert_as_unwatched(draw, watchers, **options):
    twin = unwatched(draw, len(watchers), **options)
    np.testing.assert_allclose(trained(draw, watchers, **options), twin, rtol=1e-6, atol=1e-7)


def gradient_steps(log_dir):
    return lv.read_run(log_dir).histograms("out/bias", kind="gradients").steps.tolist()


DRAWS = {"python": in_python}
if BACKEND == "tensorflow":
    import tensorflow as tf

    def with_operators(layer, x):
        order = tf.random.shuffle(tf.range(3))
        return tf.nn.dropout(tf.gather(x, order, axis=1), 0.2) + tf.random.normal(tf.shape(x), seed=7)

    DRAWS["operators"] = with_operators
GRAPH = {"jit_compile": BACKEND == "jax"}


@pytest.mark.parametrize("per_execution", [1, 3] if BACKEND != "torch" else [1])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_step_that_draws_or_counts_is_recorded_and_trains_as_unwatched(tmp_path, draw, per_execution):
    watchers = [*(LayerView(tmp_path, histogram_freq="4 steps") for _ in range(2)), None]

    assert_as_unwatched(DRAWS[draw], watchers, steps_per_execution=per_execution, **GRAPH)

    assert {4, 8, 12, 16} <= set(gradient_steps(tmp_path)) < set(range(2, 21))
    assert lv.read_run(tmp_path).scalars("loss").steps[-1] == 20


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "compiled"])
def test_a_model_that_draws_and_is_built_at_its_first_batch_trains_as_unwatched(tmp_path, mode):
    assert_as_unwatched(
        in_python, [LayerView(tmp_path, histogram_freq="4 steps")], built=False, **MODES[mode]
    )

    assert gradient_steps(tmp_path) == [4, 8, 10]


def test_a_setting_that_a_callback_changes_has_the_effect_that_it_has_unwatched(tmp_path):
    def meddle(model):
        model.layers[2].rate = 0.6
        model.layers[0].trainable = BACKEND == "jax"  # There Keras cannot go on with other weights.

    assert_as_unwatched(
        lambda _, x: x, [LayerView(tmp_path, histogram_freq="7 steps")], meddle=meddle, **GRAPH
    )

    assert gradient_steps(tmp_path) == [7, 10]


if BACKEND != "torch":

    @pytest.mark.parametrize("first", [None, ["weights", "activations"]])
    @pytest.mark.parametrize("draw", DRAWS)
    def test_a_trace_that_matters_and_is_in_use_is_kept_and_a_warning_says_so(tmp_path, draw, first):
        watchers = [first and LayerView(tmp_path / "first", kinds=first), LayerView(tmp_path / "run")]

        with pytest.warns(lv.LayerViewWarning, match="already traced this step.*Call compile"):
            assert_as_unwatched(DRAWS[draw], watchers, steps_per_execution=2, **GRAPH)

        assert lv.read_run(tmp_path / "run").histograms("out/bias").steps[-1] == 10

"""Small models, and the NumPy that they are checked against."""

import keras
import numpy as np
from keras import layers

import tb_layerview as lv
from tb_layerview.keras import LayerView

BACKEND = keras.config.backend()
BATCH = 8
RATE = 0.1

MODES = {
    "tensorflow": {
        "eager": {"run_eagerly": True},
        "graph": {"jit_compile": False},
        "xla": {"jit_compile": True},
    },
    "jax": {"eager": {"run_eagerly": True}, "jit": {"jit_compile": True}},
    "torch": {"eager": {"jit_compile": False}, "compiled": {"jit_compile": True}},
}[BACKEND]


def data(batches=6, features=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((batches * BATCH, features)).astype("float32")
    return x, (x[:, :1] * x[:, 1:2] + 0.3 * x[:, 2:3]).astype("float32")


def mlp(optimizer=None, **compile_arguments):
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(16, activation="relu", name="hidden"), layers.Dense(1, name="out")]
    )
    model.compile(optimizer or keras.optimizers.SGD(RATE), "mse", **compile_arguments)
    return model


def fit(model, log_dir, x=None, y=None, *, fitting=None, before=(), after=(), **arguments):
    """Trains with the callback, by default with a snapshot at every step, and reads the run."""
    if x is None:
        x, y = data()
    callback = LayerView(log_dir, **{"histogram_freq": "1 step", **arguments})
    batching = {"batch_size": BATCH} if y is not None else {}
    options = {"shuffle": False, "verbose": 0, **batching, **(fitting or {})}
    model.fit(x, y, callbacks=[*before, callback, *after], **options)
    return lv.read_run(log_dir)


NAMES = ["hidden/kernel", "hidden/bias", "out/kernel", "out/bias"]


def sgd_by_hand(weights, x, y, epochs=1, rate=RATE):
    """For each step of `mlp` under SGD: its loss, its mean absolute error and all four kinds."""
    weights, steps = [w.astype(np.float64) for w in weights], []
    for start in list(range(0, len(x), BATCH)) * epochs:
        inputs, targets = x[start : start + BATCH], y[start : start + BATCH]
        hidden = np.maximum(inputs @ weights[0] + weights[1], 0)
        out = hidden @ weights[2] + weights[3]
        at_out = 2 * (out - targets) / len(inputs)
        at_hidden = at_out @ weights[2].T * (hidden > 0)
        gradients = [inputs.T @ at_hidden, at_hidden.sum(0), hidden.T @ at_out, at_out.sum(0)]
        weights = [w - rate * g for w, g in zip(weights, gradients, strict=True)]
        steps.append(
            {
                "loss": np.mean((out - targets) ** 2),
                "mae": np.mean(np.abs(out - targets)),
                "weights": dict(zip(NAMES, weights, strict=True)),
                "gradients": dict(zip(NAMES, gradients, strict=True)),
                "updates": {name: -rate * g for name, g in zip(NAMES, gradients, strict=True)},
                "activations": {"hidden": hidden, "out": out},
            }
        )
    return steps


def assert_snapshot(run, path, kind, step, expected, split="train", tolerance=2e-4):
    histograms = run.histograms(path, kind=kind, split=split)
    i = histograms.steps.tolist().index(step)
    expected = np.asarray(expected, np.float64)
    assert histograms.count[i] == expected.size
    found = [getattr(histograms, name)[i] for name in ("min", "max", "mean", "std", "l2")]
    truth = [expected.min(), expected.max(), expected.mean(), expected.std(), np.linalg.norm(expected)]
    np.testing.assert_allclose(found, truth, atol=tolerance * np.abs(expected).max() + 1e-7, rtol=tolerance)


class Trainer(keras.Model):
    """Wraps a network, holds its own loss, has its own steps, and logs no loss."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.criterion = keras.losses.MeanSquaredError()
        self.error = keras.metrics.MeanAbsoluteError(name="error")

    @property
    def metrics(self):
        return [self.error]

    def call(self, x):
        return self.network(x)

    def train_step(self, *arguments):
        return getattr(self, f"_{BACKEND}_step")(*arguments)

    def test_step(self, *arguments):
        x, y = arguments[-1]
        if BACKEND != "jax":
            return self._measure(y, self.network(x))
        trainable, others, metrics = arguments[0]
        with keras.StatelessScope(self._mapping(trainable, others, metrics)) as scope:
            logs = self._measure(y, self.network(x))
        return logs, (trainable, others, [scope.get_current_value(v) for v in self.metrics_variables])

    def _measure(self, y, prediction):
        self.criterion(y, prediction)
        self.error.update_state(y, prediction)
        return self.logs(y, prediction)

    def logs(self, y, prediction):
        return {"how_far": self.error.result()}

    def apply(self, gradients):
        self.optimizer.apply(gradients, self.trainable_weights)

    def _mapping(self, *groups):
        variables = [self.trainable_variables, self.non_trainable_variables, self.metrics_variables]
        return [
            pair
            for own, group in zip(variables, groups, strict=True)
            for pair in zip(own, group, strict=True)
        ]

    def _tensorflow_step(self, batch):
        import tensorflow as tf

        x, y = batch
        with tf.GradientTape() as tape:
            prediction = self.network(x, training=True)
            loss = self.criterion(y, prediction)
        self.apply(tape.gradient(loss, self.trainable_weights))
        self.error.update_state(y, prediction)
        return self.logs(y, prediction)

    def _torch_step(self, batch):
        import torch

        x, y = batch
        self.zero_grad()
        prediction = self.network(x, training=True)
        self.criterion(y, prediction).backward()
        with torch.no_grad():
            self.apply([weight.value.grad for weight in self.trainable_weights])
        self.error.update_state(y, prediction)
        return self.logs(y, prediction)

    def _jax_step(self, state, batch):
        from jax import value_and_grad

        (trainable, others, optimizing, metrics), (x, y) = state, batch

        def loss(trainable):
            prediction, after = self.network.stateless_call(trainable, others, x, training=True)
            return self.criterion(y, prediction), (prediction, after)

        (_, (prediction, others)), gradients = value_and_grad(loss, has_aux=True)(trainable)
        mapping = self._mapping(trainable, others, metrics)
        with keras.StatelessScope(
            [*mapping, *zip(self.optimizer.variables, optimizing, strict=True)]
        ) as scope:
            self.apply(gradients)
            self.error.update_state(y, prediction)
            logs = self.logs(y, prediction)
        groups = [self.trainable_variables, self.optimizer.variables, self.metrics_variables]
        trainable, optimizing, metrics = ([scope.get_current_value(v) for v in group] for group in groups)
        return logs, (trainable, others, optimizing, metrics)


def trainer(cls=Trainer, optimizer=None, **compile_arguments):
    network = keras.Sequential([keras.Input((4,)), *mlp().layers], name="net")
    model = cls(network)
    model.compile(optimizer or keras.optimizers.SGD(RATE), **compile_arguments)
    return model

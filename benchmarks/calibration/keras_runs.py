"""`fit` under `LayerView`."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
from keras import layers

from benchmarks.calibration import data
from tb_layerview.keras import LayerView

STEPS_AN_EPOCH = 40


def mlp(bias=0.0):
    start = keras.initializers.Constant(bias)
    return [
        layers.Dense(48, name="dense_1"),
        layers.BatchNormalization(name="norm"),
        layers.ReLU(name="act"),
        layers.Dropout(0.2, name="dropout"),
        layers.Dense(32, "relu", bias_initializer=start, name="dense_2"),
    ]


def attention(cut=False):
    """Reads a digit's rows as a sequence."""
    rows = keras.Input((8, 16))
    mixed = layers.MultiHeadAttention(2, 8, name="attention")(rows, rows)
    if cut:
        mixed = layers.Lambda(keras.ops.stop_gradient, output_shape=lambda shape: shape, name="cut")(mixed)
    block = keras.Model(rows, layers.LayerNormalization(name="norm")(rows + mixed), name="block")
    return [layers.Reshape((8, 8), name="rows"), layers.Dense(16, name="embed"), block, layers.Flatten()]


@dataclass(frozen=True)
class Fit:
    body: Callable
    optimizer: str
    rate: float
    precision: str = "float32"

    def __call__(self, log_dir, seed, steps):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        keras.config.set_dtype_policy(self.precision)
        x, y, *held_out = data.digits()
        head = layers.Dense(10, dtype="float32", name="head")
        model = keras.Sequential([keras.Input((64,)), *self.body(), head])
        optimizer = getattr(keras.optimizers, self.optimizer)(self.rate)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(
            x[: 32 * STEPS_AN_EPOCH],
            y[: 32 * STEPS_AN_EPOCH],
            batch_size=32,
            epochs=max(steps // STEPS_AN_EPOCH, 1),
            validation_data=tuple(held_out),
            validation_batch_size=300,
            callbacks=[LayerView(log_dir, histogram_freq="10 steps", write_graph=False)],
            verbose=0,
        )

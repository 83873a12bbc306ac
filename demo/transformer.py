"""A small transformer that reads each digit as a sequence of eight rows. Any Keras backend."""

from typing import Any

import keras
from keras import layers
from sklearn.datasets import load_digits

from tb_layerview.keras import LayerView

WIDTH = 32


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal", name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


def block(name: str) -> keras.Model:
    inputs = keras.Input((8, WIDTH))
    normed = layers.LayerNormalization(name="norm_1")(inputs)
    x = inputs + layers.MultiHeadAttention(4, WIDTH // 4, name="attention")(normed, normed)
    wide = layers.Dense(2 * WIDTH, activation="gelu", name="up")(layers.LayerNormalization(name="norm_2")(x))
    return keras.Model(inputs, x + layers.Dense(WIDTH, name="down")(wide), name=name)


def main(log_dir: str, epochs: int = 12) -> None:
    x, y = load_digits(return_X_y=True)
    rows = (x / 16).reshape(-1, 8, 8).astype("float32")

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8)),
            layers.Dense(WIDTH, name="embed"),
            Positions(name="positions"),
            block("block_1"),
            block("block_2"),
            layers.GlobalAveragePooling1D(name="pool"),
            layers.Dense(10, name="logits"),
        ],
        name="transformer",
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(2e-3), loss, metrics=["accuracy"])
    model.fit(rows, y, epochs=epochs, validation_split=0.2, verbose=2, callbacks=[LayerView(log_dir)])


if __name__ == "__main__":
    main("logs/transformer")

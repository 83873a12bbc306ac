"""A run with a fault to find: a callback breaks one layer in mid-training, as a bad reload might.

python demo/planted_fault.py logs/planted_fault
"""

import sys
from typing import Any

import keras
from sklearn.datasets import load_digits

from tb_layerview.keras import LayerView


class BreakBias(keras.callbacks.Callback):  # type: ignore[misc]
    """Pushes most of a layer's bias so far down that its ReLU units never fire again."""

    def __init__(self, layer: Any, epoch: int) -> None:
        super().__init__()
        self.layer = layer
        self.epoch = epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == self.epoch:
            kernel, bias = self.layer.get_weights()
            bias[len(bias) // 8 :] = -10.0
            self.layer.set_weights([kernel, bias])


def main(log_dir: str, epochs: int = 10) -> None:
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    hidden = [keras.layers.Dense(64, activation="relu", name=f"dense_{i}") for i in (1, 2, 3)]
    encoder = keras.Sequential(hidden, name="encoder")
    model = keras.Sequential([keras.Input((64,)), encoder, keras.layers.Dense(10, name="head")])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model.fit(
        (x / 16).astype("float32"),
        y,
        validation_split=0.2,
        epochs=epochs,
        callbacks=[
            BreakBias(hidden[1], epoch=epochs // 2),
            LayerView(log_dir, histogram_freq="10 steps"),
        ],
        verbose=2,
    )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "logs/planted_fault")

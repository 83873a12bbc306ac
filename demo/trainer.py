"""The Trainer pattern on TensorFlow: a wrapper with its own steps, whose logs hold no loss."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

from tb_layerview.keras import LayerView


class Trainer(keras.Model):
    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network
        self.loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.accuracy]

    def train_step(self, batch: Any) -> dict[str, Any]:
        x, y = batch
        with tf.GradientTape() as tape:
            logits = self.network(x, training=True)
            loss = self.loss_fn(y, logits)
        weights = self.network.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"accuracy": self.accuracy(y, logits)}

    def test_step(self, batch: Any) -> dict[str, Any]:
        x, y = batch
        logits = self.network(x)
        self.loss_fn(y, logits)  # LayerView draws a curve for each loss that the step calls.
        return {"accuracy": self.accuracy(y, logits)}


def main(log_dir: str, epochs: int = 20) -> None:
    x, y = load_digits(return_X_y=True)

    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(128, activation="relu", name="hidden_1"),
            layers.Dropout(0.2, name="dropout"),
            layers.Dense(64, activation="tanh", name="hidden_2"),
            layers.Dense(10, name="logits"),
        ],
        name="mlp",
    )
    trainer = Trainer(network)
    trainer.compile("adam")
    trainer.fit(x / 16, y, epochs=epochs, validation_split=0.2, verbose=2, callbacks=[LayerView(log_dir)])


if __name__ == "__main__":
    main("logs/trainer")

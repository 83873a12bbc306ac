"""A small convolutional network with nested blocks, on scikit-learn's digits. Any Keras backend."""

import keras
from keras import layers
from sklearn.datasets import load_digits

from tb_layerview.keras import LayerView


def block(filters: int, name: str) -> keras.Sequential:
    return keras.Sequential(
        [
            layers.Conv2D(filters, 3, padding="same", use_bias=False, name="conv"),
            layers.BatchNormalization(momentum=0.9, name="norm"),
            layers.ReLU(name="relu"),
            layers.MaxPooling2D(name="pool"),
        ],
        name=name,
    )


def main(log_dir: str, epochs: int = 20) -> None:
    x, y = load_digits(return_X_y=True)
    images = (x / 16).reshape(-1, 8, 8, 1).astype("float32")

    keras.utils.set_random_seed(0)
    encoder = keras.Sequential([block(16, "block_1"), block(32, "block_2")], name="encoder")
    head = keras.Sequential(
        [
            layers.Flatten(name="flatten"),
            layers.Dropout(0.3, name="dropout"),
            layers.Dense(64, activation="relu", name="hidden"),
            layers.Dense(10, name="logits"),
        ],
        name="head",
    )
    model = keras.Sequential([keras.Input((8, 8, 1)), encoder, head], name="convnet")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    model.fit(images, y, epochs=epochs, validation_split=0.2, verbose=2, callbacks=[LayerView(log_dir)])


if __name__ == "__main__":
    main("logs/convnet")

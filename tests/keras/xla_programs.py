"""Fits one batch under XLA, without the callback and then with it, so that XLA dumps both programs."""

import sys

import keras
import numpy as np
from keras import layers

from tb_layerview.keras import LayerView


def fit(callbacks):
    body = [layers.Embedding(3000, 24)]
    for _ in range(6):
        body += [layers.Conv1D(24, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    head = [layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((1024,), dtype="int32"), *body, *head])
    model.compile("sgd", "mse", jit_compile=True)
    tokens = np.random.default_rng(0).integers(3000, size=(16, 1024), dtype="int32")
    model.fit(tokens, np.zeros(16), verbose=0, callbacks=callbacks)


if __name__ == "__main__":
    fit([])
    fit([LayerView(sys.argv[1], histogram_freq=None)])

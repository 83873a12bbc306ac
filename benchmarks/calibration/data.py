"""Small data sets that need no download. Each is (x, y, validation x, validation y)."""

import functools

import numpy as np
from sklearn.datasets import load_digits


@functools.cache
def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return _split((x[order] / 16).astype(np.float32), y[order])


def digit_images():
    x, _, held_out, _ = digits()
    return x, x, held_out, held_out


def few_noisy_digits():
    """128 examples, a third of them with a random label."""
    x, y, *held_out = digits()
    y = y[:128].copy()
    y[::3] = np.random.default_rng(0).integers(10, size=len(y[::3]))
    return x[:128], y, *held_out


@functools.cache
def sequences():
    """Twelve tokens out of 500, most of them rare. The label is the most frequent of the first four."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=4000)
    x = np.minimum(rng.zipf(1.4, (4000, 12)) - 1, 499)
    x = np.where(rng.random(x.shape) < 0.4, y[:, None], x)
    return _split(x, np.stack([(x == token).sum(axis=1) for token in range(4)]).argmax(axis=0))


@functools.cache
def curves():
    """A smooth function of 16 numbers, with noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 16)).astype(np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2 + x[:, 3:4] + rng.normal(0, 0.1, (3000, 1))
    return _split(x, y.astype(np.float32))


def _split(x, y):
    return x[300:], y[300:], x[:300], y[:300]

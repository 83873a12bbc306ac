"""A Flax network on scikit-learn's digits, recorded by its Optax optimizer."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import tb_layerview as lv
from tb_layerview.optax import watch


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (64, 32):
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(10, name="head")(x)


def score(params: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits = Network().apply(params, x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return loss, {"loss": loss, "accuracy": (logits.argmax(1) == y).mean()}


@jax.jit
def train_step(state: TrainState, x: jax.Array, y: jax.Array) -> TrainState:
    gradients, metrics = jax.grad(score, has_aux=True)(state.params, x, y)
    lv.log_scalars(metrics)
    return state.apply_gradients(grads=gradients)


def main(log_dir: str, epochs: int = 10) -> None:
    pixels, y = load_digits(return_X_y=True)
    x, rng = pixels / 16, np.random.default_rng(0)
    optimizer = watch(optax.adamw(optax.cosine_decay_schedule(3e-3, 46 * epochs)))
    state = TrainState.create(apply_fn=None, params=Network().init(jax.random.key(0), x[:1]), tx=optimizer)
    with lv.Recorder(log_dir):
        for _ in range(epochs):
            for rows in rng.permutation(1472).reshape(-1, 32):
                state = train_step(state, x[rows], y[rows])
            lv.log_epoch(score(state.params, x[1472:], y[1472:])[1], split="validation")


if __name__ == "__main__":
    main("logs/flax_optax")

"""A small regression in Flax linen, and a loop that keeps what `watch` should find."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tb_layerview as lv

X = np.random.default_rng(0).standard_normal((12, 8, 4)).astype("float32")


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(nn.relu(nn.Dense(16, name="stem")(x)))
        return nn.Dense(1, name="head")(nn.tanh(nn.Dense(8)(x)))


def initial():
    return Network().init(jax.random.key(0), X[0])


def loss_of(params, x):
    return jnp.mean((Network().apply(params, x) - x[:, :1] * x[:, 1:2]) ** 2)


def step_with(optimizer):
    def step(carry, x):
        params, state = carry
        loss, gradients = jax.value_and_grad(loss_of)(params, x)
        updates, state = optimizer.update(gradients, state, params)
        lv.log_scalars({"loss": loss})
        return (optax.apply_updates(params, updates), state), (loss, gradients, updates)

    return step


def train(optimizer, batches=X, compile=jax.jit):
    """Returns each batch's weights afterwards, loss, gradients and updates."""
    step, history = compile(step_with(optimizer)), []
    carry = initial(), optimizer.init(initial())
    for x in batches:
        carry, results = step(carry, x)
        history.append(jax.tree.map(np.array, (carry[0], *results)))
    return history


def by_path(tree):
    return {f"{layer}/{name}": x for layer, own in tree["params"].items() for name, x in own.items()}


def norm_of(tree):
    return np.sqrt(sum(np.sum(np.square(x, dtype=float)) for x in jax.tree.leaves(tree)))


def assert_snapshot(run, kind, step, tensors):
    assert set(run.histogram_paths(kind=kind)) == set(tensors)
    for path, x in tensors.items():
        found = run.histograms(path, kind=kind)
        i = found.steps.tolist().index(step)
        figures = [found.count[i], found.min[i], found.max[i], found.l2[i]]
        assert figures == pytest.approx([x.size, float(x.min()), float(x.max()), norm_of(x)], 1e-3, 1e-6), (
            path
        )

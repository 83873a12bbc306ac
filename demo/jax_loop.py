"""A JAX loop on scikit-learn's digits. Each epoch is one `lax.scan`, which logs from inside."""

from typing import Any

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import tb_layerview as lv

WIDTHS = {"hidden": (64, 48), "output": (48, 10)}


def logits_of(params: Any, x: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["output"]["kernel"] + params["output"]["bias"]


def loss_of(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(logits_of(params, x))[jnp.arange(len(y)), y].mean()


def train_step(params: Any, batch: Any) -> tuple[Any, None]:
    step, x, y = batch
    loss, gradients = jax.value_and_grad(loss_of)(params, x, y)
    updates = jax.tree.map(lambda gradient: -0.2 * gradient, gradients)
    params = jax.tree.map(jnp.add, params, updates)

    def snapshot() -> None:
        for kind, tree in (("weights", params), ("gradients", gradients), ("updates", updates)):
            lv.log_tensors(tree, kind=kind, step=step)

    lv.log_scalars({"loss": loss}, step=step)
    jax.lax.cond(lv.due(step), snapshot, lambda: None)
    return params, None


def main(log_dir: str, epochs: int = 10) -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, y = jnp.asarray(pixels / 16), jnp.asarray(digits)
    *keys, key = jax.random.split(jax.random.key(0), 3)
    params = {
        name: {"kernel": jax.random.normal(own, shape) * (2 / shape[0]) ** 0.5, "bias": jnp.zeros(shape[1])}
        for own, (name, shape) in zip(keys, WIDTHS.items(), strict=True)
    }

    with lv.Recorder(log_dir, histogram_freq="10 steps") as rec:
        rec.log_tensors(params)
        for epoch in range(epochs):
            rows = jax.random.permutation(jax.random.fold_in(key, epoch), 1472).reshape(-1, 32)
            steps = rec.step + 1 + jnp.arange(len(rows))
            params, _ = jax.lax.scan(train_step, params, (steps, x[rows], y[rows]))
            rec.step += len(rows)
            loss, right = (
                loss_of(params, x[1472:], y[1472:]),
                logits_of(params, x[1472:]).argmax(1) == y[1472:],
            )
            rec.log_epoch({"loss": loss, "accuracy": right.mean()}, split="validation")


if __name__ == "__main__":
    main("logs/jax_loop")

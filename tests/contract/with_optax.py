"""Runs a job in a compiled JAX step with Optax."""

import contextlib
import functools
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tb_layerview as lv
from tests.contract.job import FEATURES, UNMASKED, WIDTH, Job, recorder_options

KERNEL = "kernel"
MEDDLING = ["replace_the_optimizer", "swap_a_layer", "pickle_it", "train_in_another_thread"]


def build(job):
    rng = np.random.default_rng(1)
    params = {
        "first": {"kernel": rng.standard_normal((FEATURES, WIDTH)) / 2, "bias": np.zeros(WIDTH)},
        "gate": {"kernel": np.ones((1, 1))},
        "out": {"kernel": rng.standard_normal((WIDTH, 1)) / 3, "bias": np.zeros(1)},
    }
    params["out"] |= {"phase": np.full(4, 3 + 4j)} if job.complex_weight else {}
    return jax.tree.map(jnp.asarray, params)


def train(job, log_dir=None):
    """Returns the final weights by path. Without a `log_dir` the run is not watched."""
    options, scale = dict(job.options), job.loss_scale or 1.0
    settings = recorder_options(options)

    def make(adam):
        optimizer = (optax.adam if adam else optax.sgd)(job.rate)
        if job.frozen:
            labels = {"first": "still", "gate": "moving", "out": "moving"}
            optimizer = optax.multi_transform({"still": optax.set_to_zero(), "moving": optimizer}, labels)
        if job.loss_scale:
            optimizer = optax.apply_if_finite(optimizer, 100)
        return lv.optax.watch(optimizer, **options) if log_dir else optimizer

    def loss_of(params, scale, x, y, key):
        hidden = x @ params["first"]["kernel"] + params["first"]["bias"]
        hidden *= jax.random.bernoulli(key, 0.75, hidden.shape) if job.stochastic else 1
        hidden = jax.nn.softmax(jnp.where(jnp.arange(WIDTH) >= UNMASKED, -jnp.inf, hidden))
        hidden += getattr(jnp, job.fault)(x[:, :1] @ params["gate"]["kernel"])
        loss = jnp.mean((hidden @ params["out"]["kernel"] + params["out"]["bias"] - y) ** 2)
        return loss * scale, loss

    @functools.partial(jax.jit, static_argnums=0)
    def step(optimizer, params, state, scale, *batch):
        gradients, loss = jax.grad(loss_of, has_aux=True)(params, scale, *batch)
        updates, state = optimizer.update(jax.tree.map(lambda x: x / scale, gradients), state, params)
        lv.log_scalars({"loss": loss})
        return optax.apply_updates(params, updates), state

    optimizer = make(job.adam)
    state = optimizer.init(params := build(job))
    with lv.Recorder(log_dir, **settings) if log_dir else contextlib.nullcontext() as recorder:
        for i, (x, y) in enumerate(zip(job.x, job.y, strict=True)):
            for act in job.meddling.get(i + 1, ()):
                if act == "swap_a_layer":
                    params["out"] = build(job)["out"]
                if act in ("swap_a_layer", "replace_the_optimizer"):
                    state = (optimizer := make(i % 2)).init(params)
                if act == "pickle_it":
                    params, state = pickle.loads(pickle.dumps((params, state)))
                if act == "train_in_another_thread" and log_dir:
                    with ThreadPoolExecutor(1) as pool, tempfile.TemporaryDirectory() as other:
                        pool.submit(train, Job(steps=2), other).result()
                        assert len(lv.read_run(other).scalars("loss")) == 2
            params, state = step(optimizer, params, state, scale, x, y, jax.random.key(i))
            if recorder and settings.get("stop_on") and recorder.should_stop:
                break
    return {f"{layer}/{name}": np.asarray(x) for layer, own in params.items() for name, x in own.items()}

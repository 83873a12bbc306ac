"""Trains without a CPU backend, as under JAX_PLATFORMS=cuda. A CPU client of another name stands in."""

import os
import sys
import warnings

import jax
import numpy as np
import optax
import pytest
from jax._src import xla_bridge

import tb_layerview as lv
from tests.optax.jobs import X, norm_of, step_with, train

xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "other")
os.environ["KERAS_BACKEND"] = "jax"
warnings.simplefilter("ignore", lv.LayerViewWarning)
with pytest.raises(RuntimeError, match="CPU device"):
    jax.debug.callback(print)


def assert_one_note(name):
    run = lv.read_run(f"{sys.argv[1]}/{name}")
    assert ["need a CPU backend" in note.reason for note in run.notes] == [True]
    return run


twin, optimizer = train(optax.sgd(0.1), X[:2]), lv.optax.watch(optax.sgd(0.1))
step = jax.jit(step_with(optimizer))
for name in ("traced", "traced before"):
    with lv.Recorder(f"{sys.argv[1]}/{name}", "1 step"):
        jax.tree.map(np.testing.assert_array_equal, train(optimizer, X[:2], lambda _: step), twin)
        assert not jax.jit(lambda x: (lv.log_tensors({"x": x}), lv.due())[1])(X)
    assert assert_one_note(name).scalar_names() == []

with lv.Recorder(f"{sys.argv[1]}/eager", "1 step"):
    train(optimizer, X[:2], lambda step: step)
norms = lv.read_run(f"{sys.argv[1]}/eager").scalars("gradient_norm").values
assert norms == pytest.approx([norm_of(each[2]) for each in twin], 1e-4)

import keras  # noqa: E402


class Repeated(keras.Layer):
    def __init__(self):
        super().__init__(name="repeated")
        self.inner = keras.layers.Dense(4, name="inner")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        lv.log_scalars({"mean": x.mean()})
        return jax.lax.scan(lambda x, _: (self.inner(x), None), x, length=2)[0]


model = keras.Sequential([keras.Input([4]), Repeated(), keras.layers.Dense(1, name="head")])
model.compile("sgd", "mse")
callback = lv.keras.LayerView(f"{sys.argv[1]}/keras", histogram_freq="1 step")
model.fit(X[0], X[0, :, :1], batch_size=4, verbose=0, callbacks=[callback])
run = lv.read_run(f"{sys.argv[1]}/keras")
assert run.histograms("head", kind="activations").steps.tolist() == [1, 2]
assert sum("need a CPU backend" in note.reason for note in run.notes) == 1
assert "repeated/inner" not in run.histogram_paths(kind="activations")

"""Runs a job in Keras's `fit`, on the backend that KERAS_BACKEND names."""

import copy
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import layers, ops

from tb_layerview.keras import LayerView
from tests.contract.job import BATCH, FEATURES, UNMASKED, WIDTH

KERNEL = "kernel"


class Out(layers.Dense):
    complex_weight = False

    def build(self, shape):
        super().build(shape)
        if self.complex_weight:
            self.phase = keras.Variable(np.full(4, 3 + 4j, "complex64"), trainable=False, name="phase")


def apply(function, name):
    return layers.Lambda(function, output_shape=lambda shape: shape, name=name)


def build(job):
    x = inputs = keras.Input((FEATURES,))
    if job.cell:
        cell = apply(lambda x: 2 * x, "cell")
        x = cell(0 * x) + cell(x)
    hidden = layers.Dense(WIDTH, name="first", trainable=not job.frozen)(x)
    if job.stochastic:
        hidden = layers.Dropout(0.25)(layers.BatchNormalization(name="norm")(hidden))
    masked = apply(lambda x: ops.where(ops.arange(WIDTH) >= UNMASKED, -np.inf, x), "mask")(hidden)
    gate = layers.Dense(1, use_bias=False, kernel_initializer="ones", name="gate")(x[:, :1])
    out = Out(1, "sigmoid" if job.bounded else None, name="out")
    out.complex_weight = job.complex_weight
    return keras.Model(
        inputs, out(layers.Softmax(name="softmax")(masked) + apply(getattr(ops, job.fault), "fault")(gate))
    )


def replace_optimizer(model, x, y):
    model.optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
    model.optimizer.build(model.trainable_variables)
    model.make_train_function(force=True)


def copy_and_pickle(model, x, y):
    pickle.loads(pickle.dumps(copy.deepcopy(model.get_layer("first"))))


def save_and_load(model, x, y):
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(f"{folder}/m.weights.h5")
        model.load_weights(f"{folder}/m.weights.h5")


def take_a_trial_step(model, x, y):
    weights = model.get_weights()
    model.train_on_batch(x, y)
    model.set_weights(weights)


def use_another_thread(model, x, y):
    other = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(1)])
    other.compile("sgd", "mse", run_eagerly=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.train_on_batch, x, y).result()
        pool.submit(model, x * np.nan).result()


ACTS = replace_optimizer, copy_and_pickle, save_and_load, take_a_trial_step, use_another_thread
MEDDLING = {act.__name__: act for act in ACTS}


class Meddler(keras.callbacks.Callback):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def on_train_batch_begin(self, batch, logs=None):
        for name in self.job.meddling.get(batch + 1, ()):
            MEDDLING[name](self.model, self.job.x[0], self.job.y[0])


def train(job, log_dir=None):
    """Returns the final weights by path. Without a `log_dir` the run is not watched."""
    keras.utils.set_random_seed(0)
    model = build(job)
    optimizer = (keras.optimizers.Adam if job.adam else keras.optimizers.SGD)(job.rate)
    if job.loss_scale:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, job.loss_scale)
    model.compile(optimizer, "mse")
    callbacks = [LayerView(log_dir, **job.options)] if log_dir else []
    x, y = job.x.reshape(-1, FEATURES), job.y.reshape(-1, 1)
    model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[*callbacks, Meddler(job)])
    return {f"{layer.name}/{w.name}": w.numpy() for layer in model.layers for w in layer.weights}

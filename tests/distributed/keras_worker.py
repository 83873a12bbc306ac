"""Fits one model under each distribution that CASES names, into a directory of that name."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np

ROOT, CASES, RANK = Path(sys.argv[1]), os.environ["CASES"].split(), int(os.environ.get("RANK", "0"))
WORKERS = int(os.environ.get("WORKERS", "1"))

# Devices and clusters are set up before Keras touches its backend.
if os.environ["KERAS_BACKEND"] == "tensorflow":
    import tensorflow as tf

    if WORKERS > 1:
        several = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
elif WORKERS > 1:
    import jax

    address = os.environ["COORDINATOR"]
    jax.distributed.initialize(
        address, WORKERS, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

import keras  # noqa: E402

import tb_layerview as lv  # noqa: E402
from tb_layerview.keras import LayerView  # noqa: E402

DATA = np.random.default_rng(0).standard_normal((6, 8, 13), np.float32)


def network():
    keras.utils.set_random_seed(0)  # JAX wants the same first values in every process.
    layers = [keras.layers.Dense(16, "relu", name="hidden"), keras.layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((12,)), *layers])
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.3, weight.shape).astype("float32") for weight in model.weights])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", metrics=["mae"])
    return model


def fit(name, model, rows=slice(None)):
    def batches():
        return ((batch[rows, 1:], batch[rows, :1]) for batch in DATA)

    # By its own clock and budget, each worker would choose other steps.
    frequency = "1 step" if name == "alone" else "auto"
    callback = LayerView(ROOT / name, histogram_freq=frequency, overhead=1e-6 if RANK else 1)
    if WORKERS > 1 and keras.config.backend() == "jax":
        model.fit(batches(), callbacks=[callback], verbose=0, shuffle=False)
    else:
        x, y = DATA[..., 1:].reshape(-1, 12), DATA[..., :1].reshape(-1, 1)
        options = {"batch_size": 8, "callbacks": [callback], "verbose": 0}
        history = model.fit(x, y, shuffle=False, validation_data=(x[:16], y[:16]), **options).history
        np.save(
            ROOT / f"{name}.npy",
            [history["loss"][0], history["val_mae"][0], *model.predict(x[:8], **options)[:, 0]],
        )


def fit_awkward(name, strategy):
    """Sparse gradients, moving statistics, an AUC and a short last batch."""
    tokens, labels = np.arange(114).reshape(38, 3) % 7, np.arange(38) % 2
    weights = []
    for callbacks in ([], [LayerView(ROOT / name, histogram_freq="1 step")]):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = [keras.layers.Embedding(9, 4, name="table"), keras.layers.Flatten()]
            layers += [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1, "sigmoid")]
            model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
            model.compile("sgd", "binary_crossentropy", metrics=["auc"])
        model.fit(tokens, labels, 8, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.save(ROOT / f"{name}.npy", weights)


def own_loop(name, strategy):
    """Keras 3's fit does not run under MultiWorkerMirroredStrategy, with or without a callback."""

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(batch[:, 1:]) - batch[:, :1])) / 8
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply(gradients, model.trainable_variables)
        return tf.distribute.get_replica_context().all_reduce("SUM", [loss, *gradients])

    @tf.function
    def train(batch):
        parts = tf.split(batch, strategy.num_replicas_in_sync)
        spread = strategy.experimental_distribute_values_from_function(
            lambda c: parts[c.replica_id_in_sync_group]
        )
        return strategy.experimental_local_results(strategy.run(step, (spread,)))[0]

    with strategy.scope():
        model = network()
        model.optimizer.build(model.trainable_variables)
    due = []
    with lv.Recorder(ROOT / name, overhead=1e-6 if RANK else 1) as rec:
        for rec.step, batch in enumerate(DATA, 1):
            loss, *gradients = train(batch)
            rec.log_scalars({"loss": loss})
            if rec.due():
                due.append(rec.step)
                lv.keras.log_weights(model, gradients=gradients)
    np.save(ROOT / f"{name}-due-{RANK}.npy", due)


def distribution(name):
    if name == "data":
        return keras.distribution.DataParallel(auto_shard_dataset=False)
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["hidden/kernel"], layouts["head/kernel"] = ("batch", "model"), ("batch", None)
    return keras.distribution.ModelParallel(
        layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
    )


warnings.simplefilter("error", lv.LayerViewWarning)
for case in CASES:
    if case == "alone":
        fit(case, network())
    elif case == "multi-worker":
        own_loop(case, several)
    elif case == "mirrored":
        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with mirrored.scope():
            model = network()
        fit(case, model)
        fit_awkward("awkward", mirrored)
    else:
        with distribution(case.rpartition("-")[2]).scope():
            fit(case, network(), slice(8 // WORKERS * RANK, 8 // WORKERS * (RANK + 1)))

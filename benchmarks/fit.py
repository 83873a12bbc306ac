"""What LayerView adds to `fit`, on the backend that KERAS_BACKEND names.

    python -m benchmarks.fit [long | short | small | memory] [--seconds 60] [--quick]

The contenders take turns (see turns.py). In brackets are the lowest and highest of the run's six parts.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tb_layerview as lv
from benchmarks.turns import lap_seconds, race, spread
from tb_layerview._core import marks
from tb_layerview._runs.run import log_of

LAP = 10


def mlp(width, depth, batch):
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch * 200, width), dtype=np.float32)
    return model, x, rng.integers(0, 10, len(x))


def train(shape, who, directory, tick):
    import keras

    from tb_layerview.keras import LayerView

    class Ticks(keras.callbacks.Callback):
        """Counts steps as they finish, and leaves Keras's asynchronous dispatch as it is."""

        async_safe, over = True, False
        begun, finished = itertools.count(1), itertools.count(1)

        def on_train_batch_begin(self, batch, logs=None):
            if next(self.begun) % LAP == 0 and self.over:
                self._model.stop_training = True

        def on_train_batch_end(self, batch, logs=None):
            if next(self.finished) % LAP == 0:
                self.over = tick()

    callbacks = [Ticks()]
    if who == "ours":
        callbacks.append(LayerView(f"{directory}/ours"))
    if who == "stock":
        callbacks.append(keras.callbacks.TensorBoard(f"{directory}/stock", update_freq="batch"))
    model, x, y = mlp(*shape)
    data = {"x": x, "y": y, "batch_size": shape[2]}
    if keras.config.backend() == "tensorflow":
        data = {"x": untuned_dataset(x, y, shape[2]), "shuffle": False}
    tick()
    model.fit(**data, epochs=10**6, verbose=0, callbacks=callbacks)


def untuned_dataset(x, y, batch):
    """In a process that is stopped and continued, the iterators that Keras makes can take a minute to end."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    batches = (x.reshape(-1, batch, x.shape[1]), y.reshape(-1, batch))
    return tf.data.Dataset.from_tensor_slices(batches).with_options(options)


def race_on(shape, names, directory, seconds):
    return race({who: functools.partial(train, shape, who, directory) for who in names}, seconds)


def defaults(shape, directory, seconds):
    plain, ours = race_on(shape, ["plain", "ours"], directory, seconds).values()
    run = lv.read_run(f"{directory}/ours")
    return (
        f"a step takes {1000 * lap_seconds(plain)[0] / LAP:.1f} ms; "
        f"ours / plain {spread(lap_seconds(ours) / lap_seconds(plain))}; "
        f"the first {LAP} steps, with compiles, {ours.ends[1]:.1f} s against {plain.ends[1]:.1f} s; "
        f"{len(run.statistic('drift'))} snapshots took {log_of(run).marks_of(marks.Cost)[-1].share:.1%}"
    )


def small(directory, seconds):
    laps = race_on((32, 2, 32), ["plain", "stock", "ours"], directory, seconds / 5)
    plain, stock, ours = (1000 * lap_seconds(own) / LAP for own in laps.values())
    return (
        f"a step takes {plain[0]:.2f} ms, with stock {stock[0]:.2f}, with ours {ours[0]:.2f}; "
        f"ours adds {spread((ours - plain) / (stock - plain), '.2f')} of what stock adds"
    )


def memory(directory, seconds):
    peaks = []
    for case in ("plain", "checks", "snapshots"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(f"{case} {pool.submit(peak_megabytes, case, directory).result():,}")
    return "peak MB with 134 MB of weights: " + ", ".join(peaks)


def peak_megabytes(case, directory):
    from tb_layerview.keras import LayerView

    model, x, y = mlp(2048, 8, 32)
    frequency = "2 steps" if case == "snapshots" else None
    callbacks = [] if case == "plain" else [LayerView(f"{directory}/{case}", histogram_freq=frequency)]
    model.fit(x[:192], y[:192], batch_size=32, verbose=0, callbacks=callbacks)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6


def main():
    rows = {
        "long": functools.partial(defaults, (512, 6, 1024)),
        "short": functools.partial(defaults, (256, 6, 640)),
        "small": small,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--quick", action="store_const", const=3, dest="seconds")
    args = parser.parse_args()
    backend = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    for name in args.rows:
        with tempfile.TemporaryDirectory() as directory:
            print(f"{backend}, {name}: {rows[name](directory, args.seconds)}", flush=True)


if __name__ == "__main__":
    main()

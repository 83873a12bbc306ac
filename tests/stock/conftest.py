"""One logdir, written once by the real stock writers."""

from types import SimpleNamespace

import numpy as np
import pytest

import tb_layerview as lv

BATCHES = 5
EPOCHS = 3


def _fit(log_dir, model, validate=True, epochs=EPOCHS, validation_freq=1, **options):
    import keras

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4 * BATCHES, 6)).astype("float32"), rng.normal(size=(4 * BATCHES, 1))
    return model.fit(
        x,
        y,
        batch_size=4,
        epochs=epochs,
        verbose=0,
        validation_data=(x[:4], y[:4]) if validate else None,
        validation_freq=validation_freq,
        callbacks=[keras.callbacks.TensorBoard(str(log_dir), **options)],
    ).history


def _write_keras(root, truth):
    import keras

    def block(name):
        x = keras.Input((6,))
        return keras.Model(x, keras.layers.Dense(6, name="twin")(x), name=name)

    x = keras.Input((6,))
    hidden = keras.layers.Dense(40, name="zeta")(block("right")(block("left")(x)))
    model = keras.Model(x, keras.layers.Dense(1, name="alpha")(hidden))
    model.compile("sgd", "mse", metrics=["mae"], jit_compile=False)
    truth.history = _fit(root / "keras", model, histogram_freq=1, update_freq="batch")
    truth.kernel = model.get_layer("zeta").kernel.numpy()
    _fit(root / "epochs_only", model, validate=False, histogram_freq=1)
    _fit(root / "every_third", model, validate=False, update_freq=3, epochs=7)
    _fit(root / "twice", model, validate=False, update_freq="batch")
    truth.second = _fit(root / "twice", model, validate=False, update_freq="batch", epochs=2)
    model.optimizer.iterations.assign(0)
    _fit(root / "validated", model, epochs=5, validation_freq=2)


def _write_tensorflow(root, truth):
    import tensorflow as tf

    for split in ("train", "test"):
        writer = tf.summary.create_file_writer(str(root / "tf" / split))
        with writer.as_default():
            for step in range(3):
                tf.summary.scalar("loss", 1 / (step + 1), step)
                tf.summary.scalar("batch_size", 32, step)
                tf.summary.histogram("v1.5/kernel", truth.normal + step, step)
                tf.summary.histogram("gradients/v1.5/kernel", truth.normal / 100, step)
                tf.summary.histogram("constant", np.full(7, 2.0), step)
                tf.summary.histogram("broken", [1.0, np.nan if step == 2 else 2.0], step)
                tf.summary.text("remark", "not a number", step)
        writer.close()


def _write_torch(root, truth):
    from torch.utils.tensorboard import SummaryWriter

    for name in ("torch", "both"):
        with SummaryWriter(root / name) as writer:
            for step in range(1500):
                writer.add_scalar("Loss/train", 100.0 if step == 777 else 1.0, step)
            for step in range(3):
                for layer in ("blocks.10", "blocks.2"):
                    writer.add_histogram(f"{layer}.weight", truth.normal + step, step)
                    writer.add_histogram(f"{layer}.weight.grad", truth.normal / 100, step)
                writer.add_histogram("blocks.2.bias", np.zeros(5), step)


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    truth = SimpleNamespace(root=tmp_path_factory.mktemp("stock"))
    truth.normal = np.random.default_rng(1).normal(size=20_000)
    for write in (_write_keras, _write_tensorflow, _write_torch):
        write(truth.root, truth)
    with lv.Recorder(truth.root / "both") as recorder:
        recorder.log_scalars({"ours": 1.0}, step=1)
        for split in ("train", "samples"):
            recorder.log_images({"picture": np.zeros((8, 8))}, step=1, split=split)
    return truth

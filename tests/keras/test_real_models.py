"""Real architectures end with the weights of an unwatched twin, and have every gradient right."""

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_digits

import tb_layerview as lv
from tb_layerview.keras import LayerView
from tb_layerview.keras._layers import tree_of
from tests.keras.models import BATCH

pytestmark = pytest.mark.slow

STEPS = 2


def mobilenet(pixels):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=10, dropout=0.2)
    return model, pixels.reshape(-1, 8, 8, 1).repeat(4, 1).repeat(4, 2).repeat(3, 3).astype("float32") / 8 - 1


def lstm(pixels):
    body = [
        layers.Embedding(17, 16, mask_zero=True),
        layers.LSTM(32, dropout=0.1),
        layers.Dense(10, "softmax"),
    ]
    return keras.Sequential([keras.Input((24,), dtype="int32"), *body]), pixels[:, :24].astype("int32")


class Remembering(keras.optimizers.SGD):
    """Its slots hold the latest gradients."""

    def build(self, variables):
        super().build(variables)
        self.latest = [self.add_variable_from_reference(variable, "latest") for variable in variables]

    def _backend_update_step(self, gradients, variables, learning_rate):
        for gradient, variable in zip(gradients, variables, strict=True):
            dense = keras.ops.add(
                keras.ops.zeros(variable.shape), keras.ops.convert_to_tensor(gradient, sparse=False)
            )
            self.assign(self.latest[self._get_variable_index(variable)], dense)
        super()._backend_update_step(gradients, variables, learning_rate)


def train(make, log_dir):
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    pixels, digits = (column[: STEPS * BATCH] for column in load_digits(return_X_y=True))
    model, x = make(pixels)
    model.compile(Remembering(1e-3), "sparse_categorical_crossentropy")
    callbacks = [LayerView(log_dir, histogram_freq="2 steps")] if log_dir else []
    model.fit(x, digits, batch_size=BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    return model


@pytest.mark.parametrize("make", [mobilenet, lstm])
def test_watching_changes_nothing_and_records_every_gradient(tmp_path, make):
    model, twin = train(make, tmp_path), train(make, None)
    for found, expected in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    run, path_of = lv.read_run(tmp_path), tree_of(twin).path_of
    truth = {
        path_of[id(v)]: g.numpy() for v, g in zip(twin.trainable_weights, twin.optimizer.latest, strict=True)
    }
    assert set(run.histogram_paths(kind="gradients")) == set(truth)
    for path, gradient in truth.items():
        found, norm = run.histograms(path, kind="gradients"), float(np.linalg.norm(gradient))
        figures = [found.min[0], found.max[0], found.l2[0]]
        assert found.count[0] == gradient.size
        assert figures == pytest.approx([gradient.min(), gradient.max(), norm], abs=1e-3 * norm + 1e-6), path

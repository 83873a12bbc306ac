"""What differs between the backends."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import tb_layerview as lv
from tests.keras.models import BACKEND, BATCH, Trainer, assert_snapshot, data, fit, mlp, sgd_by_hand, trainer

pytestmark = pytest.mark.slow

_ALONE = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in {hidden} else find(name, *more)
from tests.keras.models import fit, mlp
print(fit(mlp(), sys.argv[1]).histogram_paths(kind="activations"))
"""


def test_the_callback_needs_no_framework_but_the_backends_own(tmp_path):
    hidden = sorted({"tensorflow", "jax", "torch"} - {BACKEND})

    printed = subprocess.check_output(
        [sys.executable, "-c", _ALONE.format(hidden=hidden), tmp_path], text=True
    )

    assert printed.strip() == "['hidden', 'out']"
    assert list((tmp_path / "train").glob("*tfevents*"))


def test_the_model_exports_in_mid_run_as_it_would_unwatched(tmp_path):
    class Export(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2 and BACKEND == "torch":
                import torch

                exported.append(torch.export.export(self.model, (torch.from_numpy(x),)).module())
            elif batch == 2:
                import tensorflow as tf

                self.model.export(tmp_path / "exported", verbose=False)
                loaded = tf.saved_model.load(tmp_path / "exported")
                exported.append(lambda x: loaded.serve(x).numpy())
            if batch == 2:
                outputs.append(
                    keras.ops.convert_to_numpy(exported[0](keras.ops.array(x) if BACKEND == "torch" else x))
                )

    model, (x, y), exported, outputs = mlp(), data(), [], []
    weights = sgd_by_hand(model.get_weights(), x, y)[1]["weights"]

    run = fit(model, tmp_path / "run", after=[Export()])

    hidden = np.maximum(x @ weights["hidden/kernel"] + weights["hidden/bias"], 0)
    np.testing.assert_allclose(outputs[0], hidden @ weights["out/kernel"] + weights["out/bias"], atol=1e-5)
    assert len(run.scalars("loss")) == 6


def test_a_weight_with_a_regularizer_and_several_outputs_get_their_own_batch_values(tmp_path):
    inputs = keras.Input((4,))
    heads = {name: keras.layers.Dense(1, name=name, kernel_regularizer="l2") for name in ("a", "b")}
    model = keras.Model(inputs, [head(inputs) for head in heads.values()])
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mae"], metrics=[["mae"], ["mae"]])
    x, y = data()

    run = fit(model, tmp_path, x, [y, y])

    errors = {name: (x @ head.get_weights()[0] - y).reshape(-1, BATCH) for name, head in heads.items()}
    np.testing.assert_allclose(run.scalars("a_loss").values, np.mean(errors["a"] ** 2, 1), rtol=1e-4)
    np.testing.assert_allclose(run.scalars("b_mae").values, np.mean(np.abs(errors["b"]), 1), rtol=1e-4)
    assert run.notes == []


if BACKEND == "tensorflow":
    import tensorflow as tf

    def test_a_step_that_is_itself_a_tf_function_is_tapped_and_keeps_autograph(tmp_path):
        class Decorated(Trainer):
            @tf.function
            def train_step(self, batch):
                x, y = batch
                if tf.reduce_max(x) > 1e9:
                    x = -x
                return {**self._tensorflow_step((x, y)), "remark": tf.constant("text")}

        model = trainer(Decorated)
        truth = sgd_by_hand(model.get_weights(), *data())

        with pytest.warns(lv.LayerViewWarning, match="'remark'"):
            run = fit(model, tmp_path)

        assert_snapshot(run, "net/out/kernel", "gradients", 3, truth[2]["gradients"]["out/kernel"])
        assert_snapshot(run, "net/hidden", "activations", 3, truth[2]["activations"]["hidden"])

    def test_a_tf_dataset_of_unknown_length_with_several_steps_an_execution(tmp_path):
        batches = tf.data.Dataset.from_tensor_slices(data(5)).batch(BATCH).filter(lambda x, y: True)

        run = fit(
            mlp(steps_per_execution=2), tmp_path, batches, histogram_freq="epoch", fitting={"epochs": 2}
        )

        assert run.scalars("loss").steps.tolist() == [2, 4, 5, 7, 9, 10]
        assert run.histograms("out/bias").steps.tolist() == [0, 5, 10]

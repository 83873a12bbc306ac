import keras
import numpy as np
import pytest
from keras import ops
from sklearn.metrics import f1_score, precision_score
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import tb_layerview as lv
from tests.keras.models import BACKEND, BATCH, Trainer, data, fit, mlp, sgd_by_hand, trainer

pytestmark = pytest.mark.slow


def test_a_window_is_the_metric_over_its_batches_not_a_mean_of_them(tmp_path):
    x, y = data(8)
    labels = (y > 0).astype("float32")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, activation="sigmoid")])
    metrics = [
        keras.metrics.Precision(name="precision"),
        keras.metrics.F1Score(threshold=0.5, average="micro", name="f1"),
        keras.metrics.AUC(name="auc"),
    ]
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy", metrics=metrics)
    scores = model.predict(x, verbose=0)

    run = fit(model, tmp_path, x, labels, update_freq=3, histogram_freq=0)

    assert run.scalars("f1").steps.tolist() == [3, 6, 8]
    for i, rows in enumerate([slice(0, 24), slice(24, 48), slice(48, 64)]):
        truth, guess = labels[rows], scores[rows] > 0.5
        assert run.scalars("precision").values[i] == pytest.approx(precision_score(truth, guess), abs=1e-5)
        assert run.scalars("f1").values[i] == pytest.approx(f1_score(truth, guess), abs=1e-5)
        assert run.scalars("auc").values[i] == pytest.approx(float(keras.metrics.AUC()(truth, scores[rows])))
    assert run.histogram_paths() == []


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable(shape=(), initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true))))

    def result(self):
        return self.worst * 1


def test_a_metric_that_does_not_add_up_gets_true_values_for_each_batch(tmp_path):
    run = fit(mlp(metrics=[Worst()]), tmp_path, update_freq=3, histogram_freq=0)

    np.testing.assert_allclose(run.scalars("worst").values, np.abs(data()[1]).reshape(6, -1).max(1))
    assert run.scalars("loss").steps.tolist() == [3, 6]
    assert ["does not add up" in note.reason for note in run.notes] == [True]


def test_values_without_a_metric_are_labelled_and_vectors_are_split(tmp_path):
    class Chatty(Trainer):
        def logs(self, y, prediction):
            return {
                "target": ops.mean(y),
                "ends": ops.stack([ops.min(y), ops.max(y)]),
                "step_time": ops.ones(()),
            }

    run = fit(trainer(Chatty), tmp_path, histogram_freq=0)

    batches = data()[1].reshape(6, -1)
    np.testing.assert_allclose(run.scalars("target").values, batches.mean(1), atol=1e-6)
    np.testing.assert_allclose(run.scalars("ends/1").values, batches.max(1))
    assert run.scalars("step_time").values.tolist() == [1] * 6
    assert "target" not in run.scalar_names(view="running")
    assert any(note.reason.startswith("target: no metric") for note in run.notes)


@pytest.mark.any_backend
def test_a_log_value_that_is_no_number_is_skipped_with_one_warning(tmp_path):
    class Remark(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs.update(mood="fine", extra=np.float16(2))

    with pytest.warns(lv.LayerViewWarning, match="'mood'") as caught:
        run = fit(mlp(), tmp_path, histogram_freq=0, before=[Remark()], fitting={"epochs": 2})

    assert sum(w.category is lv.LayerViewWarning for w in caught) == 1
    assert run.scalars("extra", view="epoch").values.tolist() == [2, 2]


def test_the_learning_rate_is_the_one_that_the_batch_was_trained_with(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)

    run = fit(mlp(keras.optimizers.SGD(schedule)), tmp_path, histogram_freq=0, config={"depth": 2})

    np.testing.assert_allclose(run.scalars("learning_rate").values, 0.1 * 0.5 ** np.arange(6), rtol=1e-5)
    expected = {
        "optimizer": "SGD",
        "batch_size": BATCH,
        "precision": "float32",
        "depth": 2,
        "backend": BACKEND,
    }
    assert expected.items() <= run.config.items()


def test_by_epoch_only_epoch_points_are_written(tmp_path):
    run = fit(mlp(), tmp_path, update_freq="epoch", histogram_freq="2 epochs", fitting={"epochs": 5})

    assert "loss" not in run.scalar_names()
    assert run.scalars("loss", view="epoch").steps.tolist() == [6, 12, 18, 24, 30]
    assert run.histograms("out/bias").steps.tolist() == [0, 12, 24, 30]
    assert run.histograms("out/bias", kind="gradients").steps.tolist() == [12, 24, 30]


def test_a_point_covers_an_execution_of_several_steps(tmp_path):
    model, (x, y) = mlp(steps_per_execution=4), data(11)
    x, y = x[:-3], y[:-3]
    truth = sgd_by_hand(model.get_weights(), x, y)
    losses = np.array([step["loss"] for step in truth])

    run = fit(model, tmp_path, x, y, histogram_freq="5 steps")

    assert run.scalars("loss").steps.tolist() == [4, 8, 11]
    expected = [losses[:4].mean(), losses[4:8].mean(), np.average(losses[8:], weights=[8, 8, 5])]
    np.testing.assert_allclose(run.scalars("loss").values, expected, rtol=1e-4)
    gradients = run.histograms("out/kernel", kind="gradients")
    assert gradients.steps.tolist() == [5, 10, 11]
    assert gradients.l2[1] == pytest.approx(np.linalg.norm(truth[9]["gradients"]["out/kernel"]), rel=1e-3)
    callback = lv.keras.LayerView(tmp_path)
    watched = model.predict(x, batch_size=BATCH, verbose=0, callbacks=[callback])
    np.testing.assert_allclose(watched, ops.convert_to_numpy(model(x)), atol=1e-6)


def standard_scalars(directory, tag):
    events = EventAccumulator(str(directory))
    events.Reload()
    return [(event.step, float(make_ndarray(event.tensor_proto))) for event in events.Tensors(tag)]


@pytest.mark.any_backend
def test_epoch_scalars_are_also_standard_summaries_and_no_run_of_their_own(tmp_path):
    options = {"epochs": 2, "validation_data": data(2)}
    first = fit(mlp(), tmp_path, histogram_freq=0, fitting=options)
    fit(mlp(), tmp_path, histogram_freq=0, fitting=options)

    for split in ("train", "validation"):
        expected = list(enumerate(first.scalars("loss", split=split, view="epoch").values))
        assert standard_scalars(tmp_path / split, "epoch_loss") == expected
    assert len(standard_scalars(tmp_path / "train (2)", "epoch_loss")) == 2
    assert list(lv.read_runs(tmp_path)) == [".", ". (2)"]


@pytest.mark.any_backend
def test_beside_the_stock_callback_the_standard_summaries_are_left_to_it(tmp_path):
    fit(
        mlp(),
        tmp_path,
        histogram_freq=0,
        after=[keras.callbacks.TensorBoard(tmp_path)],
        fitting={"epochs": 2},
    )

    assert len(standard_scalars(tmp_path / "train", "epoch_loss")) == 2
    assert len(list((tmp_path / "train").iterdir())) == 1
    assert list(lv.read_runs(tmp_path)) == ["."]

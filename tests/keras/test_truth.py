"""What is recorded is what the step did, and training does not notice."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerview as lv
from tb_layerview.keras import LayerView
from tests.keras.models import (
    BATCH,
    MODES,
    NAMES,
    RATE,
    assert_snapshot,
    data,
    fit,
    mlp,
    sgd_by_hand,
    trainer,
)

pytestmark = pytest.mark.slow
KINDS = ("weights", "gradients", "updates", "activations")


@pytest.mark.parametrize("mode", MODES)
def test_all_four_kinds_and_batch_values_match_numpy(tmp_path, mode):
    model, (x, y) = mlp(metrics=["mae"], **MODES[mode]), data()
    initial = model.get_weights()
    truth = sgd_by_hand(initial, x, y, epochs=2)

    run = fit(model, tmp_path, histogram_freq="3 steps", fitting={"epochs": 2})

    assert run.notes == []
    assert run.histograms("out/bias").steps.tolist() == [0, 3, 6, 9, 12]
    assert_snapshot(run, "hidden/kernel", "weights", 0, initial[0])
    for step in (3, 6, 9, 12):
        for kind in KINDS:
            assert run.histogram_paths(kind=kind) == list(truth[0][kind])
            for path, expected in truth[step - 1][kind].items():
                assert_snapshot(run, path, kind, step, expected)
    for name in ("loss", "mae"):
        batches = np.array([step[name] for step in truth])
        running = np.cumsum(batches.reshape(2, 6), axis=1) / np.arange(1, 7)
        assert run.scalars(name).steps.tolist() == list(range(1, 13))
        np.testing.assert_allclose(run.scalars(name).values, batches, rtol=1e-4)
        np.testing.assert_allclose(run.scalars(name, view="running").values, running.ravel(), rtol=1e-4)
        np.testing.assert_allclose(run.scalars(name, view="epoch").values, running[:, -1], rtol=1e-4)
    norms = [np.sqrt(sum(np.sum(g**2) for g in step["gradients"].values())) for step in truth]
    np.testing.assert_allclose(run.scalars("gradient_norm").values, norms, rtol=1e-4)
    np.testing.assert_allclose(run.scalars("learning_rate").values, [RATE] * 12, rtol=1e-6)
    assert (run.scalars("step_time").values > 0).all()


@pytest.mark.parametrize("mode", MODES)
def test_training_with_dropout_and_batch_normalization_is_unchanged(tmp_path, mode):
    class Logs(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen[-1].append(logs)

    seen, results = [], []
    for callbacks in ([], [LayerView(tmp_path, histogram_freq="2 steps")]):
        keras.utils.set_random_seed(3)
        stack = [
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((4,)), *stack])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", **MODES[mode])
        seen.append([])
        history = model.fit(
            *data(), batch_size=BATCH, shuffle=False, verbose=0, callbacks=[*callbacks, Logs()]
        )
        results.append((model.get_weights(), history.history))

    for plain, watched in zip(results[0][0], results[1][0], strict=True):
        np.testing.assert_allclose(watched, plain, atol=1e-5)
    assert results[1][1] == {"loss": pytest.approx(results[0][1]["loss"], abs=1e-5)}
    assert seen[1] == [pytest.approx(logs, abs=1e-5) for logs in seen[0]]
    assert len(lv.read_run(tmp_path).histogram_paths(kind="activations")) == 5


def test_derived_figures_match_numpy(tmp_path):
    model, (x, y) = mlp(), data()
    weights = model.get_weights()
    weights[1][:4] = -100
    model.set_weights(weights)
    last = sgd_by_hand(weights, x, y)[-1]

    run = fit(model, tmp_path)

    def norm(arrays):
        return np.sqrt(sum(np.sum(array**2) for array in arrays))

    def of(kind, names=NAMES[:2]):
        return norm(last[kind][name] for name in names)

    moved = norm(last["weights"][name] - start for name, start in zip(NAMES, weights, strict=True))
    assert run.statistic("gradient_norm", "hidden").values[-1] == pytest.approx(of("gradients"), rel=1e-3)
    assert run.statistic("update_ratio", "hidden").values[-1] == pytest.approx(
        of("updates") / of("weights"), rel=1e-3
    )
    assert run.statistic("drift").values[[0, -1]] == pytest.approx([0, moved], rel=1e-3)
    dead = np.mean(last["activations"]["hidden"].max(axis=0) == 0)
    assert run.statistic("dead", "hidden").values[-1] == dead >= 0.25


def test_a_trainer_gives_inner_layers_all_kinds_and_a_curve_for_its_loss(tmp_path):
    model, (x, y) = trainer(), data()
    truth = sgd_by_hand(model.get_weights(), x, y)

    run = fit(model, tmp_path, fitting={"validation_data": (x[:16], y[:16])})

    assert [layer.path for layer in run.layers] == ["net", "net/hidden", "net/out"]
    for kind in KINDS:
        for path, expected in truth[3][kind].items():
            assert_snapshot(run, f"net/{path}", kind, 4, expected)
    losses = [step["loss"] for step in truth]
    np.testing.assert_allclose(run.scalars("criterion").values, losses, rtol=1e-4)
    np.testing.assert_allclose(run.scalars("criterion", view="epoch").values, [np.mean(losses)], rtol=1e-4)
    np.testing.assert_allclose(run.scalars("how_far").values, [step["mae"] for step in truth], rtol=1e-4)
    assert len(run.scalars("criterion", split="validation", view="epoch")) == 1
    assert run.notes == []


def test_validation_evaluate_and_predict_record_under_their_splits(tmp_path):
    model = mlp()
    held_x, held_y = data(2, seed=5)
    fit(model, tmp_path, fitting={"epochs": 4, "validation_data": (held_x, held_y), "validation_freq": 2})
    truth = sgd_by_hand(model.get_weights(), held_x, held_y, rate=0)
    callback = LayerView(tmp_path)

    loss = model.evaluate(held_x, held_y, batch_size=BATCH, verbose=0, callbacks=[callback])
    predictions = model.predict(held_x, batch_size=BATCH, verbose=0, callbacks=[callback])

    run = lv.read_run(tmp_path)
    assert run.splits == ["train", "validation", "test", "predict"]
    np.testing.assert_allclose(predictions, model.predict(held_x, verbose=0), atol=1e-6)
    losses = [step["loss"] for step in truth]
    assert run.scalars("loss", split="validation").steps.tolist() == [12, 12, 24, 24]
    np.testing.assert_allclose(run.scalars("loss", split="validation").values[2:], losses, rtol=1e-4)
    np.testing.assert_allclose(run.scalars("loss", split="test").values, losses, rtol=1e-4)
    assert run.scalars("loss", split="test", view="epoch").values == pytest.approx([loss])
    for split in ("validation", "test", "predict"):
        assert_snapshot(run, "hidden", "activations", 24, truth[0]["activations"]["hidden"], split)

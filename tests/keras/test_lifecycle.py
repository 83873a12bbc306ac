"""Arguments, second runs, resumes, interruptions, and leaving the model as it was found."""

import copy
import gc
import pickle
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._recorder import active
from tb_layerview._recorder.caller import Caller
from tb_layerview.keras import LayerView
from tb_layerview.keras._internals import operation_modules
from tb_layerview.keras._taps import Taps
from tests.keras.models import BATCH, assert_snapshot, data, fit, mlp, sgd_by_hand

pytestmark = pytest.mark.slow


class Crash(keras.callbacks.Callback):
    """Raises like Ctrl-C as the given batch of a `fit`, counted from 1, begins."""

    def __init__(self, at):
        super().__init__()
        self.left = at

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def steps(run):
    return run.scalars("loss").steps.tolist()


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"update_freq": "step"}, "'batch', 'epoch'"),
        ({"update_freq": 0}, "above 0"),
        ({"histogram_freq": "10s"}, "'10 steps' or '10 seconds'"),
        ({"kinds": ["grads"]}, "'gradients'"),
        ({"include": 3}, "glob"),
        ({"overhead": 2}, "at most 1"),
        ({"resume": True}, "'always'"),
        ({"config": 3}, "mapping"),
        ({"log_dir": None}, "path"),
    ],
)
def test_a_wrong_argument_raises_at_once_with_the_valid_forms(arguments, message):
    with pytest.raises(lv.LayerViewError, match=message):
        LayerView(**arguments)


@pytest.mark.any_backend
def test_a_log_dir_that_cannot_be_written_is_an_error_before_training(tmp_path):
    (tmp_path / "file").write_text("")
    model = mlp()

    with pytest.raises(lv.LayerViewError, match="Cannot write"):
        fit(model, tmp_path / "file" / "run")
    assert int(model.optimizer.iterations) == 0


@pytest.mark.any_backend
def test_a_keras_2_model_is_refused():
    legacy = type("Model", (), {"__module__": "tf_keras.src.engine.training"})

    with pytest.raises(lv.LayerViewError, match="Keras 2"):
        LayerView().set_model(legacy())


def test_a_second_fit_continues_even_after_compile_and_a_fresh_model_is_a_new_run(tmp_path, caplog):
    model = mlp()
    fit(model, tmp_path / "run")
    model.compile("adam", "mse")
    continued = fit(model, tmp_path / "run")
    fresh = fit(mlp(), tmp_path / "run")

    assert steps(continued) == list(range(1, 13))
    assert continued.histograms("out/bias").steps.tolist() == list(range(13))
    assert (fresh.name, steps(fresh)) == ("run (2)", list(range(1, 7)))
    assert steps(lv.read_runs(tmp_path)["run"]) == list(range(1, 13))
    printed = caplog.text
    assert "continuing run 'run' from step 6" in printed
    assert "new run, 'run (2)'" in printed


def test_a_loaded_model_continues_from_its_iteration_count_and_keeps_its_drift(tmp_path):
    model = mlp()
    fit(model, tmp_path / "run")
    model.save(tmp_path / "model.keras")
    unbroken = fit(model, tmp_path / "run", fitting={"epochs": 2})

    run = fit(keras.saving.load_model(tmp_path / "model.keras"), tmp_path / "run")

    assert steps(run) == list(range(1, 13))
    np.testing.assert_allclose(
        run.statistic("drift").values, unbroken.statistic("drift").values[:13], rtol=1e-4
    )
    assert len(lv.read_run(tmp_path / "run", superseded=True).scalars("loss")) == 24


@pytest.mark.any_backend
def test_evaluating_an_earlier_checkpoint_supersedes_nothing(tmp_path):
    checkpoints = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    fit(mlp(), tmp_path / "run", histogram_freq=0, after=[checkpoints], fitting={"epochs": 2})

    model = keras.saving.load_model(tmp_path / "1.keras")
    model.evaluate(*data(), verbose=0, callbacks=[LayerView(tmp_path / "run", histogram_freq=0)])

    run = lv.read_run(tmp_path / "run")
    assert steps(run) == list(range(1, 13))
    assert run.scalars("loss", split="test", view="epoch").steps.tolist() == [6]


@pytest.mark.any_backend
def test_loaded_weights_continue_from_the_initial_epoch(tmp_path):
    fit(mlp(), tmp_path, histogram_freq=0, fitting={"epochs": 3})

    run = fit(mlp(), tmp_path, histogram_freq=0, fitting={"initial_epoch": 1, "epochs": 2})

    assert (run.name, steps(run)) == (tmp_path.name, list(range(1, 13)))


@pytest.mark.parametrize(("place", "save_freq", "resumed"), [("before", "epoch", 6), ("after", 4, 8)])
def test_backup_and_restore_continues_the_run(tmp_path, place, save_freq, resumed):
    def attempt(*more):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq=save_freq)
        return fit(
            mlp(), tmp_path / "run", histogram_freq=0, fitting={"epochs": 2}, **{place: [backup, *more]}
        )

    with pytest.raises(KeyboardInterrupt):
        attempt(Crash(11))
    run = attempt()

    assert (run.name, steps(run)) == ("run", list(range(1, resumed + 7)))


def test_after_an_interruption_all_is_on_disk_and_what_is_left_is_inert(tmp_path):
    model = mlp()
    model.make_train_function()
    original = model.train_function

    with pytest.raises(KeyboardInterrupt):
        fit(model, tmp_path, update_freq=2, after=[Crash(4)])
    assert active.current() is None
    model.fit(*data(), batch_size=BATCH, verbose=0)

    assert model.train_function is original
    assert steps(lv.read_run(tmp_path)) == [2, 3]


@pytest.mark.parametrize("place", ["before", "after"])
def test_after_early_stopping_the_last_weights_are_the_last_steps_not_the_restored_ones(tmp_path, place):
    model = mlp()
    truth = sgd_by_hand(model.get_weights(), *data(), epochs=2)
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)

    run = fit(model, tmp_path, histogram_freq="100 steps", fitting={"epochs": 9}, **{place: [stopping]})

    assert run.histograms("out/kernel").steps.tolist() == [0, 12]
    assert_snapshot(run, "out/kernel", "weights", 12, truth[-1]["weights"]["out/kernel"])


def test_a_model_that_was_never_compiled_can_predict(tmp_path):
    model = keras.Sequential([keras.layers.Dense(3, name="dense")])

    outputs = model.predict(data(1)[0], verbose=0, callbacks=[LayerView(tmp_path)])

    assert_snapshot(lv.read_run(tmp_path), "dense", "activations", 0, outputs, "predict")


def test_a_dataset_of_unknown_length_gets_the_right_steps(tmp_path):
    class Unsized(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return data(1, seed=i)

    def batches():
        yield from (data(1, seed=i) for i in range(5))

    assert steps(fit(mlp(), tmp_path / "a", batches(), histogram_freq="epoch")) == [1, 2, 3, 4, 5]
    assert steps(fit(mlp(), tmp_path / "b", Unsized(), fitting={"epochs": 2})) == [1, 2, 3, 4, 5, 6]


def test_saving_cloning_and_copying_in_mid_run_leave_no_trace(tmp_path):
    class Meddler(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 3:
                self.model.save(tmp_path / f"{len(kept)}.keras")
                assert "call" not in vars(self.model.layers[0])
                clones = [pickle.loads(pickle.dumps(self.model)), keras.models.clone_model(self.model)]
                kept.append((clones[0].get_weights(), copy.deepcopy(callback), pickle.dumps(callback)))

    kept, callback = [], LayerView(tmp_path / "run", histogram_freq="1 step")
    for callbacks in ([], [callback]):
        model = mlp(metrics=["mae"])
        model.fit(*data(), batch_size=BATCH, shuffle=False, verbose=0, callbacks=[*callbacks, Meddler()])
        things = [model, model.optimizer, *model.layers, *model.metrics]
        kept[-1] += ([sorted(vars(thing)) for thing in things],)

    np.testing.assert_allclose(kept[1][0][0], kept[0][0][0], atol=1e-6)
    assert kept[1][3] == kept[0][3]
    with zipfile.ZipFile(tmp_path / "1.keras") as saved:
        assert not any(b"layerview" in saved.read(name).lower() for name in saved.namelist())
    assert steps(lv.read_run(tmp_path / "run")) == list(range(1, 7))


def test_a_cell_that_is_run_again_leaves_nothing_behind(tmp_path):
    callbacks = []
    for _ in range(3):
        callback = LayerView(tmp_path, histogram_freq=0)
        mlp().fit(*data(1), verbose=0, callbacks=[callback])
        callbacks.append(weakref.ref(callback))
    del callback
    keras.utils.clear_session()
    gc.collect()

    assert len(lv.read_runs(tmp_path)) == 3
    assert [reference() for reference in callbacks[:2]] == [None, None]
    assert not any("layerview" in thread.name for thread in threading.enumerate())


@pytest.mark.any_backend
def test_reading_an_argument_of_fit_keeps_none_of_its_other_variables_alive():
    source = """
def fit(batch_size):
    iterator = set()
    alive = weakref.ref(iterator)
    found = Caller("keras", ["fit"]).variable("batch_size")
    iterator = None
    return found, batch_size, alive()
"""
    namespace = {"__name__": "keras.trainer", "weakref": weakref, "Caller": Caller}
    exec(source, namespace)

    assert namespace["fit"](8) == (8, 8, None)


def test_steps_that_overlap_in_threads_see_only_their_own_calls_and_leave_no_tap():
    def shared():
        return [keras.losses.Loss.__call__, *(getattr(m, "relu", None) for m in operation_modules())]

    def step(name, enters_after, leaves_after):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        taps = Taps(model, {}, lambda: True, training=False, eager=True)
        assert reached[enters_after].wait(60)
        with taps.installed(inspects=True):
            reached[f"{name} entered"].set()
            assert reached["second entered"].wait(60)
            keras.losses.MeanSquaredError(name=name)(np.ones((1, 1)), keras.ops.relu(np.ones((1, 1))))
            assert reached[leaves_after].wait(60)
        reached[f"{name} left"].set()
        return [call[0].name for call in taps.loss_calls], [call[0] for call in taps.functions]

    reached = {
        name: threading.Event()
        for name in ("start", "first entered", "second entered", "first left", "second left")
    }
    reached["start"].set()
    before = shared()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(step, ["first", "second"], ["start", "first entered"], ["start", "first left"]))
    assert found == [(["first"], ["relu"]), (["second"], ["relu"])]
    assert shared() == before

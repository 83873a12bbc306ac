"""Layers that Keras has quantized, against what they compute."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerview as lv
from tb_layerview._runs.run import log_of
from tb_layerview.keras import _internals, log_weights
from tests.keras.models import data, fit

pytestmark = pytest.mark.slow


def quantized(mode):
    keras.utils.set_random_seed(0)
    base = layers.Dense(9, use_bias=False, name="base")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(7, name="stem"), base, layers.Dense(1)])
    base.quantize(mode)
    return model, keras.ops.convert_to_numpy(base(np.eye(7, dtype="float32")))


def assert_stands_for(run, path, weight):
    found, node = run.histograms(path), log_of(run).node_at[path]
    assert (node.shape, node.params, found.count[-1]) == (weight.shape, weight.size, weight.size)
    expected = [weight.min(), weight.max(), np.linalg.norm(weight)]
    assert [found.min[-1], found.max[-1], found.l2[-1]] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_kernel_under_lora_is_recorded_as_what_it_stands_for(tmp_path, mode):
    model, kernel = quantized(mode)
    model.layers[1].enable_lora(2)
    model.compile("sgd", "mse")

    run = fit(model, tmp_path, *data(3), write_images=True)

    assert_stands_for(run, "base/kernel", kernel)
    assert log_of(run).node_at["base/kernel"].type == mode
    assert [layer.params for layer in run.layers] == [35, 63 + 2 * (7 + 9), 10]
    assert run.notes == [] and lv.diagnose(run) == []


def test_the_scales_of_float8_training_are_state(tmp_path):
    model, _ = quantized("float8")
    model.compile("sgd", "mse")

    run = fit(model, tmp_path, *data(3))

    assert_stands_for(run, "base/kernel", model.layers[1].kernel.numpy())
    assert log_of(run).node_at["base/kernel_amax_history"].variety == "state"
    assert run.notes == [] and lv.diagnose(run) == []


def test_log_weights_decodes_an_embedding(tmp_path):
    table = layers.Embedding(5, 7, name="table")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table])
    model.quantize("int4")
    with lv.Recorder(tmp_path):
        log_weights(model, step=1)

    run = lv.read_run(tmp_path)
    assert run.histogram_paths() == ["table/embeddings"]
    assert_stands_for(run, "table/embeddings", keras.ops.convert_to_numpy(table(np.arange(5))))


@pytest.mark.any_backend
def test_packed_bytes_are_left_out_where_keras_has_no_decoder(tmp_path, monkeypatch):
    model, _ = quantized("int4")
    model.compile("sgd", "mse")
    monkeypatch.setattr(_internals, "get_strategy", lambda mode: None)

    run = fit(model, tmp_path, *data(1))

    assert "base/kernel" not in run.histogram_paths()
    assert ["cannot decode" in str(note) for note in run.notes] == [True]

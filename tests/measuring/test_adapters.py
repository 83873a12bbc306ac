"""One suite for every array library, on the host and by the path that accelerators take."""

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import tb_layerview as lv
from tb_layerview._core.histogram import histogram_of
from tb_layerview._measuring import pooling, reduction
from tb_layerview._measuring.dispatch import adapter_of
from tests.measuring.checks import guard
from tests.measuring.places import PLACES, converter, to_torch
from tests.reference import assert_matches

pytestmark = pytest.mark.slow

N = 20_000
RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(N).astype(np.float32)


def planted(*values):
    array = NORMAL.copy()
    array[RNG.choice(N, len(values), replace=False)] = values
    return array


CASES = {
    "some not finite": planted(np.nan, -np.nan, np.inf, -np.inf),
    "all nan": np.full(N, np.nan, np.float32),
    "outlier": planted(1e6),
    "narrow": 0.97 + NORMAL * np.float32(0.001),
    "all equal": np.full(N, 0.3, np.float32),
    "mostly zeros": NORMAL * (RNG.random(N) < 0.01),
    "one element": np.array(2.5, np.float32),
    "empty": np.empty((0, 3), np.float32),
    "tiny": NORMAL * np.float32(1e-30),
    "huge": NORMAL * np.float32(1e30),
    "transposed": NORMAL.reshape(100, -1).T,
    "bfloat16": NORMAL.astype(ml_dtypes.bfloat16),
    "float16": NORMAL.astype(np.float16),
    "float8": NORMAL.astype(ml_dtypes.float8_e4m3fn),
    "float64": 1e100 + RNG.standard_normal(N) * 1e90,
    "int8": (NORMAL * 20).astype(np.int8),
    "int32": (NORMAL * 1e8).astype(np.int32),
    "bool": NORMAL > 1,
}


@pytest.fixture(params=PLACES, ids="-".join)
def convert(request, monkeypatch):
    monkeypatch.setattr(reduction, "CHUNK", N // 2)
    return converter(*request.param, monkeypatch)


def log(log_dir, tensors):
    with lv.Recorder(log_dir) as rec:
        rec.log_tensors(tensors)
    return lv.read_run(log_dir)


@pytest.mark.parametrize("case", CASES)
def test_a_histogram_is_true_and_agrees_with_numpys(tmp_path, convert, case):
    array = CASES[case]
    with jax.enable_x64(case == "float64"):
        run = log(tmp_path, {"x": convert(array), "numpy": array})
    assert_matches(run.histograms("x"), 0, array)
    assert run.histograms("x").std == pytest.approx(run.histograms("numpy").std, rel=1e-4, nan_ok=True)


def test_scalars_of_any_type_are_their_values(tmp_path, convert):
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, bool]
    with lv.Recorder(tmp_path) as rec:
        for step, dtype in enumerate(dtypes):
            rec.log_scalars(
                {"one": convert(np.ones((), dtype)), "v": convert(np.eye(2, dtype=dtype)[1])}, step=step
            )
        with pytest.raises(lv.LayerViewError, match="'matrix' has shape"):
            rec.log_scalars({"matrix": convert(np.ones((2, 2), np.float32))})
    run = lv.read_run(tmp_path)
    assert [run.scalars(name).values.tolist() for name in ("one", "v/0", "v/1")] == [
        [1] * 5,
        [0] * 5,
        [1] * 5,
    ]


def test_units_are_judged_alike(convert):
    output = np.maximum(NORMAL.reshape(-1, 5, 4), 0) * np.array([0, 1, 1, 1], np.float32)
    calls = {str(axis): [pooling.measure(convert(output), "relu", axis)] for axis in (-1, 1)}
    found = pooling.pooled(calls, guard()).values()
    assert [(each.statistics.units, each.statistics.dead) for each in found] == [(4, 1), (5, 0)]


@pytest.mark.parametrize("make", [np.array, torch.tensor, tf.Variable])
def test_the_caller_may_change_a_value_once_it_is_logged(tmp_path, make):
    value = make([1.0, 1.0])
    with lv.Recorder(tmp_path) as rec:
        rec.log_scalars({"x": value})
        rec.log_tensors({"x": value})
        value.assign([9.0, 9.0]) if make is tf.Variable else value.__imul__(9)
    run = lv.read_run(tmp_path)
    assert (run.scalars("x/0").values.tolist(), run.histograms("x").max.tolist()) == ([1], [1])


def test_the_kernel_reads_subnormals_on_a_thread_that_flushes_them_and_leaves_it_so():
    array = NORMAL * np.float32(1e-41)
    assert torch.set_flush_denormal(True)
    try:
        found = histogram_of(adapter_of(array).pieces(array))
        assert not (array * 2).any()
    finally:
        torch.set_flush_denormal(False)
    assert (found.statistics.zeros, found.statistics.max) == (np.sum(array == 0), array.max())


def test_sparse_tensors_count_as_their_dense_equivalent(tmp_path):
    dense = np.array([[0, 0], [3, 5], [0, 0]], np.float32)
    tensors = {
        "slices": tf.IndexedSlices(tf.constant([[1.0, 2], [2, 3]]), tf.constant([1, 1]), tf.constant([3, 2])),
        "sparse": tf.sparse.from_dense(dense),
        "coo": torch.tensor(dense).to_sparse(),
    }
    run = log(tmp_path, tensors)
    for path in tensors:
        assert_matches(run.histograms(path), 0, dense)


@pytest.mark.parametrize("failure", [None, "it is turned off"])
def test_torchs_bfloat16_is_read_in_place(tmp_path, monkeypatch, failure):
    monkeypatch.setattr("tb_layerview._measuring.kernel.FAILURE", failure)
    tensor = to_torch(CASES["bfloat16"]).reshape(100, -1).T
    (piece,) = adapter_of(tensor).pieces(tensor.detach())
    assert piece.array.ctypes.data == tensor.data_ptr()
    assert_matches(log(tmp_path, {"x": tensor}).histograms("x"), 0, CASES["bfloat16"])


@pytest.mark.parametrize("failure", [None, "it is turned off"])
def test_zeros_are_counted_on_a_thread_that_flushes_subnormals(tmp_path, monkeypatch, failure):
    monkeypatch.setattr("tb_layerview._measuring.kernel.FAILURE", failure)
    assert torch.set_flush_denormal(True)
    try:
        run = log(tmp_path, {"x": CASES["mostly zeros"]})
    finally:
        torch.set_flush_denormal(False)
    assert_matches(run.histograms("x"), 0, CASES["mostly zeros"])

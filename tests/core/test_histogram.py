"""The histogram against the slow reference, through a real recorder, real files and the reader."""

import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tb_layerview as lv
from tb_layerview._core.histogram import histogram_of
from tb_layerview._core.pieces import CHUNK, EXACT_LIMIT, HostPiece, Zeros
from tb_layerview._core.series import SeriesKey
from tb_layerview._measuring import kernel
from tb_layerview._runs.run import log_of
from tests.reference import assert_matches
from tests.tensors import CASES, LAYOUTS, normal, planted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SIZES = {"small": 3_000, "chunked": CHUNK + 5_001, "sampled": EXACT_LIMIT + 70_001}


@pytest.fixture(params=["kernel", "numpy"])
def method(request, monkeypatch):
    assert kernel.FAILURE is None, "Run `make kernel`."
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "FAILURE", "it is turned off")
    return request.param


def recorded(directory, array):
    with lv.Recorder(directory) as rec:
        rec.log_tensors({"w": array})
    run = lv.read_run(directory)
    assert run.notes == []
    return run


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("case", CASES)
def test_a_histogram_has_the_promised_accuracy(tmp_path, method, case, size):
    array = CASES[case](np.random.default_rng(0), SIZES[size])
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)


@pytest.mark.parametrize(
    "array", [np.float32(3), 2.5, np.ones((1, 1)), np.empty(0), np.empty((3, 0), np.int8), [1, 2], -0.0]
)
def test_single_elements_and_empty_tensors_are_recorded(tmp_path, array):
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)


@pytest.mark.parametrize("rows", [10, 3_000, 12_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_accuracy_and_is_left_unchanged(tmp_path, method, layout, rows):
    base = np.random.default_rng(1).standard_normal((rows, 100), np.float32) + np.arange(100, dtype="f4")
    before = base.copy()
    array = LAYOUTS[layout](base)
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)
    np.testing.assert_array_equal(base, before)


def test_a_tensor_of_several_stretches_is_accurate_where_only_one_holds_a_nan(tmp_path, method):
    array = normal(np.random.default_rng(2), 2 * 2**22 + 100)
    array[2**22 :] += 3
    array[5] = np.nan
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i2", "u1"]), st.integers(0, 300)))
def test_any_small_array_has_the_promised_accuracy(array):
    with tempfile.TemporaryDirectory() as directory:
        assert_matches(recorded(directory, array).histograms("w"), 0, array)


@pytest.mark.parametrize("size", SIZES)
def test_an_outlier_is_visible_and_the_bell_is_still_a_bell(tmp_path, method, size):
    array = planted(normal(np.random.default_rng(3), SIZES[size]), 1e6)
    edges, counts = recorded(tmp_path, array).histograms("w").bins(0)
    assert (edges[-1], counts[-1]) == (1e6, 1)
    assert np.sum(np.abs(edges) < 3) >= 20


@pytest.mark.parametrize("size", SIZES)
def test_the_tails_are_exact_and_only_numpys_large_bulk_is_marked_as_estimated(tmp_path, method, size):
    array = np.random.default_rng(4).standard_cauchy(SIZES[size]).astype(np.float32)
    log, key = log_of(recorded(tmp_path, array)), SeriesKey("w", "weights", "train")
    (found,) = log.distributions({key: log.rows(key)})[key]
    start, stop = found.bins.bulk
    true = np.histogram(array.astype(np.float64), found.bins.edges)[0]
    assert 0 < start < stop < len(true)
    np.testing.assert_array_equal(found.bins.counts[:start], true[:start])
    np.testing.assert_array_equal(found.bins.counts[stop:], true[stop:])
    assert found.estimated == ((size, method) == ("sampled", "numpy"))

    exponents = np.frexp(array[array > 0])[1] - 1 - found.magnitudes.exponent
    true = np.bincount(exponents, minlength=len(found.magnitudes.positive))
    assert np.abs(found.magnitudes.positive - true).max() <= (0.005 * array.size if found.estimated else 0)


def test_pieces_merge_into_the_histogram_of_the_whole():
    values = normal(np.random.default_rng(5), 5_000)
    whole = histogram_of([HostPiece(np.concatenate([values, np.zeros(700, np.float32)]))])
    merged = histogram_of([HostPiece(values[:10]), HostPiece(values[:0]), Zeros(700), HostPiece(values[10:])])
    assert merged.statistics[:5] == whole.statistics[:5]
    assert merged.statistics[5:7] == pytest.approx(whole.statistics[5:7], abs=1e-6)
    np.testing.assert_array_equal(merged.magnitudes, whole.magnitudes)
    assert (whole.knots[:-2] <= merged.knots[1:-1]).all()
    assert (merged.knots[1:-1] <= whole.knots[2:]).all()


@pytest.mark.parametrize("first", [0.0, np.nan])
def test_a_large_tensor_is_never_copied(first):
    array = np.resize(normal(np.random.default_rng(6), 10_007), 20_000_000)
    array[0] = first
    tracemalloc.start()
    histogram_of([HostPiece(array)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_a_stored_histogram_takes_under_600_bytes(tmp_path):
    rng = np.random.default_rng(7)
    with lv.Recorder(tmp_path) as rec:
        for step in range(10):
            tensors = {f"w{i}": normal(rng, 2 ** (6 + i % 10)) for i in range(50)}
            rec.log_tensors(tensors, kind="updates", step=step)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*tfevents*")) / 500 < 600

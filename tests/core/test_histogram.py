"""The histogram against the slow reference, through a real recorder, real files and the reader."""

import tempfile
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tb_layerview as lv
from tb_layerview._core.histogram import histogram_of
from tb_layerview._core.pieces import CHUNK, EXACT_LIMIT, HostPiece, Zeros
from tb_layerview._core.series import SeriesKey
from tb_layerview._runs.run import log_of
from tests.reference import assert_matches

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SIZES = {"small": 3_000, "chunked": CHUNK + 5_001, "sampled": EXACT_LIMIT + 70_001}


def recorded(directory, array):
    with lv.Recorder(directory) as rec:
        rec.log_tensors({"w": array})
    run = lv.read_run(directory)
    assert run.notes == []
    return run


def planted(values, *odd):
    values[np.linspace(7, len(values) - 7, len(odd)).astype(int)] = odd
    return values


def normal(rng, n):
    return rng.standard_normal(n, np.float32)


CASES = {
    "normal": normal,
    "some NaN and Inf": lambda r, n: planted(normal(r, n), np.nan, np.inf, -np.inf, np.nan),
    "mostly NaN": lambda r, n: np.where(r.random(n) < 0.999, np.nan, normal(r, n)),
    "all NaN": lambda r, n: np.full(n, np.nan, np.float32),
    "all Inf": lambda r, n: np.full(n, -np.inf, np.float32),
    "an outlier": lambda r, n: planted(normal(r, n), 1e6),
    "outliers at float32's limits": lambda r, n: planted(normal(r, n), 3e38, -3e38),
    "narrow": lambda r, n: 0.97 + 0.001 * normal(r, n),
    "very narrow float64": lambda r, n: 1e9 + 1e-3 * r.standard_normal(n),
    "all equal": lambda r, n: np.full(n, 0.1, np.float32),
    "all equal but one": lambda r, n: planted(np.ones(n, np.float32), 1.5),
    "all zeros": lambda r, n: np.zeros(n, np.float32),
    "99% zeros": lambda r, n: normal(r, n) * (r.random(n) < 0.01),
    "rectified": lambda r, n: np.maximum(normal(r, n), 0),
    "1e-30": lambda r, n: 1e-30 * normal(r, n),
    "1e30": lambda r, n: 1e30 * normal(r, n),
    "subnormal": lambda r, n: 1e-42 * normal(r, n),
    "1e-200": lambda r, n: 1e-200 * r.standard_normal(n),
    "1e200": lambda r, n: 1e200 * r.standard_normal(n),
    "two peaks": lambda r, n: (0.01 * normal(r, n) + 100 * (r.random(n) < 0.3)).astype(np.float32),
    "heavy tails": lambda r, n: r.standard_cauchy(n).astype(np.float32),
    "thirty decades": lambda r, n: (10 ** r.uniform(-30, 0, n)).astype(np.float32),
    "sorted": lambda r, n: np.sort(normal(r, n)),
    "periodic": lambda r, n: (np.arange(n) % 5).astype(np.float32) + 0.01 * normal(r, n),
    "a tiny half": lambda r, n: normal(r, n) * np.where(np.arange(n) < n // 2, 1e-25, 1).astype(np.float32),
    "bfloat16": lambda r, n: normal(r, n).astype(ml_dtypes.bfloat16),
    "float16": lambda r, n: planted(300 * normal(r, n), np.inf).astype(np.float16),
    "float8": lambda r, n: normal(r, n).astype(ml_dtypes.float8_e4m3fn),
    "int8": lambda r, n: r.integers(-128, 128, n, np.int8),
    "int64": lambda r, n: r.integers(-(2**52), 2**52, n),
    "uint32": lambda r, n: r.integers(2**32 - 9, 2**32, n, np.uint32),
    "bool": lambda r, n: r.random(n) < 0.2,
    "big-endian": lambda r, n: normal(r, n).astype(">f4"),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("case", CASES)
def test_a_histogram_has_the_promised_accuracy(tmp_path, case, size):
    array = CASES[case](np.random.default_rng(0), SIZES[size])
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)


@pytest.mark.parametrize(
    "array", [np.float32(3), 2.5, np.ones((1, 1)), np.empty(0), np.empty((3, 0), np.int8), [1, 2], -0.0]
)
def test_single_elements_and_empty_tensors_are_recorded(tmp_path, array):
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)


LAYOUTS = {
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "permuted": lambda a: a.reshape(-1, 10, 10).transpose(1, 0, 2),
}


@pytest.mark.parametrize("rows", [10, 3_000, 12_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_accuracy_and_is_left_unchanged(tmp_path, layout, rows):
    base = np.random.default_rng(1).standard_normal((rows, 100), np.float32) + np.arange(100, dtype="f4")
    before = base.copy()
    array = LAYOUTS[layout](base)
    assert_matches(recorded(tmp_path, array).histograms("w"), 0, array)
    np.testing.assert_array_equal(base, before)


def test_a_tensor_of_several_stretches_is_accurate_where_only_one_holds_a_nan(tmp_path):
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
def test_an_outlier_is_visible_and_the_bell_is_still_a_bell(tmp_path, size):
    array = planted(normal(np.random.default_rng(3), SIZES[size]), 1e6)
    edges, counts = recorded(tmp_path, array).histograms("w").bins(0)
    assert (edges[-1], counts[-1]) == (1e6, 1)
    assert np.sum(np.abs(edges) < 3) >= 20


@pytest.mark.parametrize("size", SIZES)
def test_the_tails_are_exact_and_only_a_large_bulk_is_marked_as_estimated(tmp_path, size):
    array = np.random.default_rng(4).standard_cauchy(SIZES[size]).astype(np.float32)
    log, key = log_of(recorded(tmp_path, array)), SeriesKey("w", "weights", "train")
    (found,) = log.distributions({key: log.rows(key)})[key]
    start, stop = found.bins.bulk
    true = np.histogram(array.astype(np.float64), found.bins.edges)[0]
    assert 0 < start < stop < len(true)
    np.testing.assert_array_equal(found.bins.counts[:start], true[:start])
    np.testing.assert_array_equal(found.bins.counts[stop:], true[stop:])
    assert found.estimated == (size == "sampled")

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

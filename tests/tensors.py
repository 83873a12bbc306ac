"""Tensors that are hard to summarize."""

import ml_dtypes
import numpy as np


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

LAYOUTS = {
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "permuted": lambda a: a.reshape(-1, 10, 10).transpose(1, 0, 2),
}

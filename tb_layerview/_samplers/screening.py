"""Finds the elements whose diagnostics are worst, so that ArviZ need look only at those.

ArviZ takes one element at a time. These are the same estimators (arXiv:1903.08008) for many
elements at once, in single precision. They choose elements; their values are never reported.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from tb_layerview._core.parallel import in_parallel

_CHUNK_VALUES = 2**17


def estimates(values: NDArray[Any]) -> NDArray[np.float64]:
    """R-hat, bulk ESS and tail ESS as [3, element], for values [chain, draw, element]."""
    chains, draws, elements = values.shape
    total = chains * (draws // 2) * 2
    # A tie's rank is a mean, so ranks come in halves.
    scores = special.ndtri((np.arange(2 * total - 1) / 2 + 5 / 8) / (total + 1 / 4)).astype(np.float32)
    width = max(_CHUNK_VALUES // total, 1)

    def of_chunk(first: int) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return _estimates(
                np.ascontiguousarray(np.moveaxis(values[:, :, first : first + width], 2, 0)), scores
            )

    return np.concatenate(in_parallel(of_chunk, range(0, elements, width)), axis=1)


def _estimates(values: NDArray[Any], scores: NDArray[np.float32]) -> NDArray[np.float64]:
    half = values.shape[2] // 2
    split = np.concatenate([values[:, :, :half], values[:, :, -half:]], axis=1)
    normal, ordered = _normalized(split, scores)
    middle = ordered.shape[1] // 2
    median = (ordered[:, middle - 1] + ordered[:, middle]) / 2
    folded, _ = _normalized(np.abs(split - median[:, None, None]), scores)
    if values.shape[2] % 2:
        ordered = np.sort(values.reshape(len(values), -1), axis=1)
    bounds = (ordered[:, int(level * (ordered.shape[1] - 1))] for level in (0.05, 0.95))
    tails = [_ess((split <= bound[:, None, None]).astype(np.float32)) for bound in bounds]
    return np.array([np.fmax(_r_hat(normal), _r_hat(folded)), _ess(normal), np.fmin(*tails)], np.float64)


def _normalized(split: NDArray[Any], scores: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """The normal scores of each element's ranks, and its values in order."""
    flat = split.reshape(len(split), -1)
    total = flat.shape[1]
    order = (flat.argsort(axis=1) + np.arange(0, flat.size, total)[:, None]).ravel()
    ordered = flat.take(order)
    differs = np.ones(flat.size, bool)
    differs[1:] = ordered[1:] != ordered[:-1]
    differs[::total] = True
    firsts = np.flatnonzero(differs)
    ties = np.diff(firsts, append=flat.size)
    normal = np.empty(flat.size, np.float32)
    normal[order] = np.repeat(scores.take(2 * (firsts % total) + ties - 1), ties)
    return normal.reshape(split.shape), ordered.reshape(flat.shape)


def _r_hat(split: NDArray[np.float32]) -> NDArray[Any]:
    length = split.shape[2]
    between = split.mean(axis=2).var(axis=1, ddof=1, dtype=np.float64)
    within = split.var(axis=2, ddof=1).mean(axis=1)
    return np.asarray(np.sqrt(between / within + (length - 1) / length))


def _ess(split: NDArray[np.float32]) -> NDArray[Any]:
    elements, chains, length = split.shape
    means = split.mean(axis=2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(split - means, padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = fft.irfft(power, padded)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(axis=1, ddof=1))
    correlation[:, 0] = 1
    # Geyer's sequence: sums of neighbouring lags, while positive, made monotone.
    end = 2 * max((length - 1) // 2, 1)
    even = correlation[:, 0:end:2]
    pairs = even + correlation[:, 1:end:2]
    counted = np.logical_and.accumulate(pairs > 0, axis=1)
    counted[:, -1] = False
    time = 2 * np.where(counted, np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1) - 1
    time += np.fmax(even[np.arange(elements), counted.sum(axis=1)], 0)
    total = chains * length
    return np.asarray(np.where(np.isnan(pairs[:, 0]), total, total / np.maximum(time, 1 / np.log10(total))))

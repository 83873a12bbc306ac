"""Made-up chains, and ArviZ's verdict on them, one element at a time."""

import numpy as np
from arviz_stats.base import array_stats


def correlated(shape, seed=0, correlation=0.5):
    """AR(1) chains [chain, draw, ...]."""
    values = np.random.default_rng(seed).normal(size=shape)
    for i in range(1, shape[1]):
        values[:, i] += correlation * values[:, i - 1]
    return values


def by_element(values):
    """R-hat, bulk ESS and tail ESS as [3, element]."""
    flat = np.moveaxis(np.reshape(values, (*np.shape(values)[:2], -1)), 2, 0)
    tail = array_stats.ess(flat, method="tail", prob=(0.05, 0.95))
    return np.array([array_stats.rhat(flat), array_stats.ess(flat, method="bulk"), tail])


def worst(values):
    r_hat, bulk, tail = by_element(values)
    return [r_hat.max(), bulk.min(), tail.min()]


def final(run, name):
    found = run.chain_diagnostics(name)
    return [found.r_hat[-1], found.ess_bulk[-1], found.ess_tail[-1]]

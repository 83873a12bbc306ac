"""Tiny targets and kernels, quick to trace."""

import tensorflow as tf
import tensorflow_probability as tfp


def log_prob(w, b):
    return -0.5 * (tf.reduce_sum(w * w, -1) + b * b)


def start(*chains):
    return [tf.fill([*chains, 3], 0.5), tf.fill(chains, 0.7)]


def adaptive_hmc(target=log_prob, step_size=0.4, leapfrogs=2):
    inner = tfp.mcmc.HamiltonianMonteCarlo(target, step_size, leapfrogs)
    return tfp.mcmc.DualAveragingStepSizeAdaptation(inner, num_adaptation_steps=15)


def random_walk(target=log_prob):
    return tfp.mcmc.RandomWalkMetropolis(target)

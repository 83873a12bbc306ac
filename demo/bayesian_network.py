"""A small Bayesian network sampled with HMC. Its states are named as paths, so it reads layer by layer.

Hidden units can swap places, so the chains agree about the noise but need not about single weights.

python demo/bayesian_network.py logs/bayesian_network
"""

import sys
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

import tb_layerview as lv
from tb_layerview import tfp as lvtfp

tfd = tfp.distributions

SHAPES = {
    "dense_1/kernel": [1, 8],
    "dense_1/bias": [8],
    "dense_2/kernel": [8, 1],
    "dense_2/bias": [1],
    "log_noise": [],
}
CHAINS = 4


def main(log_dir: str, draws: int = 1000, warmup: int = 500) -> None:
    x = tf.linspace(-2.0, 2.0, 40)[:, None]
    y = tf.sin(2 * x) + 0.3 * tf.random.stateless_normal(x.shape, [0, 0])

    def log_prob(*state: Any) -> Any:
        kernel_1, bias_1, kernel_2, bias_2, log_noise = state
        mean = tf.tanh(x @ kernel_1 + bias_1[:, None]) @ kernel_2 + bias_2[:, None]
        fit = tfd.Normal(mean, tf.exp(log_noise)[:, None, None]).log_prob(y)
        terms = [fit, *map(tfd.Normal(0.0, 1.0).log_prob, state)]
        return sum(tf.reduce_sum(tf.reshape(term, [CHAINS, -1]), -1) for term in terms)

    kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(
        tfp.mcmc.HamiltonianMonteCarlo(log_prob, step_size=0.01, num_leapfrog_steps=60),
        num_adaptation_steps=int(0.8 * warmup),
    )
    start = [tf.random.stateless_normal([CHAINS, *shape], [1, i]) for i, shape in enumerate(SHAPES.values())]
    with lv.Recorder(log_dir, histogram_freq="20 steps"):
        lvtfp.sample_chain(
            draws, start, kernel=kernel, seed=0, num_burnin_steps=warmup, names=list(SHAPES), jit_compile=True
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "logs/bayesian_network")

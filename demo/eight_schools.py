"""Rubin's eight schools with NUTS, twice. The centred form diverges in its funnel; the other does not.

python demo/eight_schools.py logs/eight_schools
"""

import sys
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

import tb_layerview as lv
from tb_layerview import tfp as lvtfp

tfd, tfb = tfp.distributions, tfp.bijectors

EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]
CHAINS = 4


def priors_and_data(mu: Any, tau: Any, theta: Any) -> Any:
    priors = tfd.Normal(0.0, 5.0).log_prob(mu) + tfd.HalfCauchy(0.0, 5.0).log_prob(tau)
    return priors + tf.reduce_sum(tfd.Normal(theta, ERRORS).log_prob(EFFECTS), -1)


def centred(mu: Any, tau: Any, theta: Any) -> Any:
    schools = tfd.Normal(mu[:, None], tau[:, None]).log_prob(theta)
    return tf.reduce_sum(schools, -1) + priors_and_data(mu, tau, theta)


def non_centred(mu: Any, tau: Any, z: Any) -> Any:
    schools = tfd.Normal(0.0, 1.0).log_prob(z)
    return tf.reduce_sum(schools, -1) + priors_and_data(mu, tau, mu[:, None] + tau[:, None] * z)


def main(log_dir: str, draws: int = 1000, warmup: int = 400) -> None:
    for model, effects in ((centred, "theta"), (non_centred, "z")):
        nuts = tfp.mcmc.NoUTurnSampler(model, step_size=[0.6, 0.2, 0.2], max_tree_depth=7)
        kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(
            tfp.mcmc.TransformedTransitionKernel(nuts, [tfb.Identity(), tfb.Exp(), tfb.Identity()]),
            num_adaptation_steps=int(0.8 * warmup),
            target_accept_prob=0.85,
        )
        start = [tf.zeros(CHAINS), tf.fill([CHAINS], 3.0), tf.random.stateless_normal([CHAINS, 8], [0, 0])]
        with lv.Recorder(f"{log_dir}/{model.__name__}"):
            lvtfp.sample_chain(
                draws,
                start,
                kernel=kernel,
                seed=0,
                num_burnin_steps=warmup,
                names=["mu", "tau", effects],
                jit_compile=True,
            )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "logs/eight_schools")

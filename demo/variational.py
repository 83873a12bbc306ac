"""A small Bayesian network fitted by variational inference, with a normal for each weight.

python demo/variational.py logs/variational
"""

import sys
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

import tb_layerview as lv
from tb_layerview import tfp as lvtfp

tfd = tfp.distributions

SHAPES = {"dense_1/kernel": [1, 16], "dense_1/bias": [16], "dense_2/kernel": [16, 1], "dense_2/bias": [1]}


def normal(path: str, shape: list[int], seed: int) -> Any:
    """The variables' names become their paths in the tab."""
    loc = tf.Variable(0.5 * tf.random.stateless_normal(shape, [1, seed]), name=f"{path}_loc")
    log_scale = tf.Variable(tf.fill(shape, -4.0), name=f"{path}_log_scale")
    return tfd.Independent(tfd.Normal(loc, tfp.util.DeferredTensor(log_scale, tf.exp)), len(shape))


def main(log_dir: str, steps: int = 1500) -> None:
    x = tf.linspace(-2.0, 2.0, 200)[:, None]
    y = tf.sin(2 * x) + 0.2 * tf.random.stateless_normal(x.shape, [0, 0])

    def log_prob(*weights: Any) -> Any:
        kernel_1, bias_1, kernel_2, bias_2 = weights
        mean = tf.tanh(x @ kernel_1 + bias_1[:, None]) @ kernel_2 + bias_2[:, None]
        terms = [tfd.Normal(mean, 0.2).log_prob(y), *map(tfd.Normal(0.0, 1.0).log_prob, weights)]
        return sum(tf.reduce_sum(term, list(range(1, term.shape.rank))) for term in terms)

    parts = [normal(path, shape, seed) for seed, (path, shape) in enumerate(SHAPES.items())]
    posterior, optimizer = tfd.JointDistributionSequential(parts), tf_keras.optimizers.Adam(0.02)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def fit() -> Any:
        return tfp.vi.fit_surrogate_posterior(
            log_prob, posterior, optimizer, steps, sample_size=4, seed=[0, 0], trace_fn=lvtfp.vi_tracer()
        )

    with lv.Recorder(log_dir, histogram_freq="20 steps"):
        losses = fit()
    print(f"The loss fell from {losses[0]:,.0f} to {losses[-1]:,.0f}.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "logs/variational")

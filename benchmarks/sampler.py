"""What watching adds to a sampler whose draws take about 5 ms.

    python -m benchmarks.sampler [--quick] [--hidden N] [--draws N]

HMC samples a Bayesian network in 4 chains; the number of leapfrog steps is set to give that pace. Watched
and unwatched runs alternate. A watched run includes its checkpoints, its final diagnostics and closing the
recorder. Compiling is left out of both.
"""

import argparse
import importlib
import statistics
import tempfile
import time

import tensorflow as tf
import tensorflow_probability as tfp

import tb_layerview as lv
from tb_layerview import tfp as lvtfp

CHAINS = 4
INPUTS = 8
DRAW_SECONDS = 0.005
BLOCK = 100


class Network:
    def __init__(self, hidden):
        shapes = {
            "dense_1/kernel": [INPUTS, hidden],
            "dense_1/bias": [1, hidden],
            "dense_2/kernel": [hidden, 1],
            "dense_2/bias": [1, 1],
        }
        self.names = list(shapes)
        self.start = [0.1 * tf.random.stateless_normal([CHAINS, *s], [0, 1]) for s in shapes.values()]
        self.weights = sum(rows * columns for rows, columns in shapes.values())
        self.x = tf.random.stateless_normal([256, INPUTS], [0, 2])
        self.y = tf.sin(self.x[:, :1])

    def log_prob(self, *state):
        errors = tf.tanh(self.x @ state[0] + state[1]) @ state[2] + state[3] - self.y
        return -0.5 * sum(tf.reduce_sum(part**2, [1, 2]) for part in (errors, *state))

    def kernel(self, leapfrogs):
        hmc = tfp.mcmc.HamiltonianMonteCarlo(self.log_prob, 0.01, leapfrogs)
        return tfp.mcmc.SimpleStepSizeAdaptation(hmc, num_adaptation_steps=BLOCK)


def traced(network, leapfrogs, draws, _):
    """A function that samples with TFP's own loop, and returns when its timing began."""
    kernel = network.kernel(leapfrogs)

    @tf.function(autograph=False)
    def sample(watched):
        tracer = lvtfp.chain_tracer(network.names) if watched else None
        return tfp.mcmc.sample_chain(draws, network.start, kernel=kernel, trace_fn=tracer, seed=[0, 0])

    def run(watched):
        sample.get_concrete_function(watched)
        began = time.perf_counter()
        sample(watched)
        return began

    return run


def in_blocks(network, leapfrogs, draws, jit_compile):
    """Likewise for `sample_chain`. Its first block, which compiles, is extra and not timed."""

    def run(_):
        times = []
        lvtfp.sample_chain(
            draws + BLOCK,
            network.start,
            kernel=network.kernel(leapfrogs),
            seed=0,
            names=network.names,
            jit_compile=jit_compile,
            on_block=lambda _: times.append(time.perf_counter()),
        )
        return times[0]

    return run


def seconds(run, watched):
    with tempfile.TemporaryDirectory() as log_dir:
        if watched:
            with lv.Recorder(log_dir):
                began = run(True)
        else:
            began = run(False)
        return time.perf_counter() - began


def leapfrogs_for_pace(make, network, jit_compile):
    leapfrogs = 8
    for _ in range(2):
        run = make(network, leapfrogs, BLOCK, jit_compile)
        pace = min(seconds(run, False) for _ in range(2)) / BLOCK
        leapfrogs = max(round(leapfrogs * DRAW_SECONDS / pace), 1)
    return leapfrogs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--hidden", type=int, default=16)
    parser.add_argument("--draws", type=int, default=2000)
    options = parser.parse_args()
    draws, repeats = (BLOCK, 1) if options.quick else (options.draws, 3)
    network = Network(options.hidden)

    began = time.perf_counter()
    importlib.import_module("arviz_stats.base")
    print(f"Importing arviz-stats, once a process: {time.perf_counter() - began:.2f} s")
    print(f"{network.weights:,} weights, {CHAINS} chains, {draws:,} draws, median of {repeats}\n")
    print("| sampler | unwatched, ms a draw | watched | added | least to most |\n|---|---|---|---|---|")
    for title, make, jit_compile in (
        ("`chain_tracer` in `tf.function`", traced, False),
        ("`sample_chain`", in_blocks, False),
        ("`sample_chain` with XLA", in_blocks, True),
    ):
        leapfrogs = 2 if options.quick else leapfrogs_for_pace(make, network, jit_compile)
        run = make(network, leapfrogs, draws, jit_compile)
        if make is traced:
            run(False), run(True)  # A graph is optimized at its first run. No recorder is active.
        pairs = [(seconds(run, False), seconds(run, True)) for _ in range(repeats)]
        bare, watched = (1000 * statistics.median(column) / draws for column in zip(*pairs, strict=True))
        added = [after / before - 1 for before, after in pairs]
        spread = f"{min(added):.1%} to {max(added):.1%}"
        print(f"| {title} | {bare:.2f} | {watched:.2f} | {statistics.median(added):.1%} | {spread} |")


if __name__ == "__main__":
    main()

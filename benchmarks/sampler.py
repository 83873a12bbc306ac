"""What watching adds to a sampler whose draws take about 6 ms.

    python -m benchmarks.sampler [--quick] [--hidden N] [--draws N]

HMC samples a Bayesian network in 4 chains; the number of leapfrog steps is set to give that pace. Watched
and unwatched runs take turns (see turns.py). A watched run includes its checkpoints, its final
diagnostics and closing the recorder. Imports and compiling are left out of both.
"""

import argparse
import contextlib
import functools
import importlib
import os
import statistics
import tempfile
import time

import tensorflow as tf
import tensorflow_probability as tfp

import tb_layerview as lv
from benchmarks.turns import race
from tb_layerview import tfp as lvtfp

CHAINS = 4
INPUTS = 8
DRAW_SECONDS = 0.006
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


def traced(network, leapfrogs, draws, watched, tick):
    """With TFP's own loop."""
    kernel = network.kernel(leapfrogs)

    @tf.function(autograph=False)
    def sample(count):
        tracer = lvtfp.chain_tracer(network.names) if watched else None
        return tfp.mcmc.sample_chain(count, network.start, kernel=kernel, trace_fn=tracer, seed=[0, 0])

    sample(tf.constant(2))  # A graph is optimized at its first run.
    with recorder(watched):
        tick()
        sample(tf.constant(draws))


def in_blocks(network, leapfrogs, draws, watched, tick, jit_compile):
    """With ours. Its first block, which compiles, is extra and not timed."""
    with recorder(watched):
        lvtfp.sample_chain(
            draws + BLOCK,
            network.start,
            kernel=network.kernel(leapfrogs),
            seed=0,
            names=network.names,
            jit_compile=jit_compile,
            on_block=lambda _: tick(),
        )


@contextlib.contextmanager
def recorder(watched):
    with (
        tempfile.TemporaryDirectory() as log_dir,
        lv.Recorder(log_dir) if watched else contextlib.nullcontext(),
    ):
        yield


def contend(sampler, hidden, leapfrogs, draws, watched, tick):
    importlib.import_module("tb_layerview._samplers.convergence")
    sampler(Network(hidden), leapfrogs, draws, watched, tick)


def leapfrogs_for_pace(sampler, hidden):
    leapfrogs = 8
    for _ in range(2):
        ticks = []
        contend(
            sampler, hidden, leapfrogs, BLOCK, False, lambda ticks=ticks: ticks.append(time.perf_counter())
        )
        leapfrogs = max(round(leapfrogs * DRAW_SECONDS * BLOCK / (time.perf_counter() - ticks[0])), 1)
    return leapfrogs


SAMPLERS = {
    "chain_tracer in tf.function": traced,
    "sample_chain": functools.partial(in_blocks, jit_compile=False),
    "sample_chain with XLA": functools.partial(in_blocks, jit_compile=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--hidden", type=int, default=16)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    draws, rounds = (BLOCK, 1) if options.quick else (options.draws, options.rounds)

    os.environ["TQDM_DISABLE"] = "1"
    print(
        f"{Network(options.hidden).weights:,} weights, {CHAINS} chains, {draws:,} draws, median of {rounds}"
    )
    for title, sampler in SAMPLERS.items():
        leapfrogs = 2 if options.quick else leapfrogs_for_pace(sampler, options.hidden)
        work = functools.partial(contend, sampler, options.hidden, leapfrogs, draws)
        races = [race({w: functools.partial(work, w) for w in (False, True)}) for _ in range(rounds)]
        added = [laps[True].ends[-1] / laps[False].ends[-1] - 1 for laps in races]
        pace = 1000 * statistics.median(laps[False].ends[-1] for laps in races) / draws
        spread = f"{statistics.median(added):.1%} [{min(added):.1%}, {max(added):.1%}]"
        print(f"{title}: a draw takes {pace:.2f} ms; watching adds {spread}", flush=True)


if __name__ == "__main__":
    main()

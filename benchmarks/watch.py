"""What `watch` adds to the training of a PyTorch transformer, and what one snapshot costs.

    python -m benchmarks.watch [--quick] [--seconds N] [--rounds N]

Runs alternate, and each ratio is taken within a round. A watched run includes its first and last weights
and closing the recorder. A snapshot's cost is what it adds to a step when every step has one. If wandb is
installed, `wandb.watch` runs offline beside it; that records weights and gradients only.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import statistics
import tempfile
import time

import torch
from torch import nn

import tb_layerview as lv
from tb_layerview.torch import watch

VOCABULARY, WIDTH, DEPTH = 2048, 256, 4
BATCH, LENGTH = 16, 64


def transformer():
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(DEPTH)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


@contextlib.contextmanager
def unwatched(model, optimizer):
    yield lambda loss: None


@contextlib.contextmanager
def watched(model, optimizer, histogram_freq="auto", **options):
    with tempfile.TemporaryDirectory() as log_dir, lv.Recorder(log_dir, histogram_freq) as rec:
        watch(model, optimizer, **options)
        yield lambda loss: rec.log_scalars({"loss": loss})


@contextlib.contextmanager
def with_wandb(model, optimizer):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    with tempfile.TemporaryDirectory() as directory, wandb.init(dir=directory) as run:
        run.watch(model, log="all", log_freq=1)
        yield lambda loss: run.log({"loss": loss.item()})


def train(watching, steps):
    """Seconds a step, over the whole run and over its loop alone."""
    model, tokens = transformer(), torch.randint(VOCABULARY, (BATCH, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    began = time.perf_counter()
    with watching(model, optimizer) as log:
        looping = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            log(loss)
        loop = time.perf_counter() - looping
    return (time.perf_counter() - began) / steps, loop / steps


def report(label, values, unit):
    print(f"{label}: {statistics.median(values):.3f}{unit} ({min(values):.3f} to {max(values):.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--seconds", type=float, default=60, help="the length of a run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds, few = (1, 1) if options.quick else (options.rounds, 10)
    train(unwatched, 1)
    steps = 2 if options.quick else round(options.seconds / train(unwatched, few)[1])
    size = sum(parameter.numel() for parameter in transformer().parameters())
    print(f"{size:,} parameters, {steps} steps a run, {torch.get_num_threads()} threads")

    pairs = [(train(unwatched, steps)[0], train(watched, steps)[0]) for _ in range(rounds)]
    report("unwatched step", [1000 * plain for plain, _ in pairs], " ms")
    report("watched with the defaults", [ours / plain for plain, ours in pairs], "x")

    every_step = functools.partial(watched, histogram_freq="1 step")
    peers = {
        "all four kinds": every_step,
        "weights and gradients": functools.partial(every_step, kinds=("weights", "gradients")),
    }
    if importlib.util.find_spec("wandb"):
        peers["wandb.watch"] = with_wandb
    else:
        print("wandb is not installed, and is left out")
    added = {name: [] for name in peers}
    for _ in range(rounds):
        plain = train(unwatched, few)[1]
        for name, watching in peers.items():
            added[name].append(1000 * (train(watching, few)[1] - plain))
    for name, values in added.items():
        report(f"snapshot, {name}", values, " ms")


if __name__ == "__main__":
    main()

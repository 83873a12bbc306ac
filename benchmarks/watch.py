"""What `watch` adds to the training of a PyTorch transformer, and what one snapshot costs.

    python -m benchmarks.watch [--quick] [--seconds N]

The contenders take turns (see turns.py). A watched run includes its last weights and closing the
recorder. A snapshot's cost is what it adds to a step when every step has one. If wandb is
installed, `wandb.watch` runs offline beside it; that records weights and gradients only.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import tempfile

import torch
from torch import nn

import tb_layerview as lv
from benchmarks.turns import lap_seconds, race, spread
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


def train(watching, tick):
    model, tokens = transformer(), torch.randint(VOCABULARY, (BATCH, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with watching(model, optimizer) as log:
        while not tick():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            log(loss)


def step_milliseconds(peers, seconds, **options):
    laps = race({name: functools.partial(train, watching) for name, watching in peers.items()}, seconds)
    return {name: 1000 * lap_seconds(own, **options) for name, own in laps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="the length of a run")
    parser.add_argument("--quick", action="store_const", const=3, dest="seconds")
    seconds = parser.parse_args().seconds
    size = sum(parameter.numel() for parameter in transformer().parameters())
    peers = {"plain": unwatched, "ours": watched, "checks": functools.partial(watched, histogram_freq=None)}
    plain, ours, checks = step_milliseconds(peers, seconds).values()
    print(f"{size:,} parameters; a step takes {plain[0]:.0f} ms; watched / plain {spread(ours / plain)}")
    print(f"the checks alone, without snapshots: {spread(checks / plain)}")

    every_step = functools.partial(watched, histogram_freq="1 step")
    peers = {
        "plain": unwatched,
        "all four kinds": every_step,
        "weights and gradients": functools.partial(every_step, kinds=("weights", "gradients")),
    }
    if importlib.util.find_spec("wandb"):
        peers["wandb.watch"] = with_wandb
    else:
        print("wandb is not installed, and is left out")
    steps = step_milliseconds(peers, seconds / 4, closing=False)
    plain = steps.pop("plain")
    for name, own in steps.items():
        print(f"snapshot, {name}: {spread(own - plain, '.0f')} ms")


if __name__ == "__main__":
    main()

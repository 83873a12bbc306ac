"""What LayerView adds to `fit`, on the backend that KERAS_BACKEND names.

    python -m benchmarks.fit [defaults | small | memory] [--seconds 60] [--quick]

The contenders train at once and take turns, a few steps each, so that a busy machine slows them alike.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._runs.run import log_of
from tb_layerview.keras import LayerView


def mlp(width: int, depth: int, batch: int) -> tuple[Any, Any, Any]:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch * 200, width), dtype=np.float32)
    return model, x, rng.integers(0, 10, len(x))


class Turns:
    """Lets one thread run at a time, in a ring, and keeps a clock for each that stops while it waits."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.seconds: dict[str, list[float]] = {name: [] for name in names}
        self.finished = False
        self._go = {name: threading.Semaphore(name == names[0]) for name in names}
        self._local = threading.local()

    def clock(self) -> float:
        return time.perf_counter() - getattr(self._local, "waited", 0.0)

    def wait(self, name: str) -> None:
        began = time.perf_counter()
        self._go[name].acquire()
        self._local.waited = getattr(self._local, "waited", 0.0) + time.perf_counter() - began

    def hand_on(self, name: str) -> None:
        self._go[self.names[(self.names.index(name) + 1) % len(self.names)]].release()


class TakeTurns(keras.callbacks.Callback):
    """Uses the begin hook only, which leaves Keras's asynchronous dispatch as it is."""

    def __init__(self, turns: Turns, name: str, steps: int, seconds: float) -> None:
        super().__init__()
        self.turns, self.name, self.steps, self.budget = turns, name, steps, seconds
        self.seen, self.began = 0, turns.clock()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        turns = self.turns
        if self.seen and self.seen % self.steps == 0 and not self._model.stop_training:
            keras.ops.convert_to_numpy(self.model.weights[-1])  # Waits for steps still under way.
            turns.seconds[self.name].append(turns.clock() - self.began)
            self.began = turns.clock()
            turns.hand_on(self.name)
            turns.wait(self.name)
            if self.name == turns.names[0]:
                turns.finished = sum(turns.seconds[self.name][1:]) > self.budget
            self._model.stop_training = turns.finished
        self.seen += 1


def race(
    shape: tuple[int, int, int], contenders: dict[str, Callable[[], list[Any]]], steps: int, seconds: float
) -> dict[str, Any]:
    """The seconds of each turn. The first turn holds the compiles."""
    turns = Turns(list(contenders))
    # LayerView must budget against its own share of the wall time, as it would alone.
    from tb_layerview._record.schedule import Schedule

    Schedule.__init__.__defaults__ = (turns.clock,)

    def train(name: str) -> None:
        turns.wait(name)
        model, x, y = mlp(*shape)
        callbacks = [TakeTurns(turns, name, steps, seconds), *contenders[name]()]
        model.fit(x, y, batch_size=shape[2], epochs=10**6, verbose=0, callbacks=callbacks)
        turns.hand_on(name)

    threads = [threading.Thread(target=train, args=(name,)) for name in contenders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {name: np.array(times) for name, times in turns.seconds.items()}


def ratio(top: Any, bottom: Any) -> str:
    """Of the totals, with a 90% bootstrap interval over the turns."""
    picks = np.random.default_rng(0).integers(0, len(top), (2000, len(top)))
    low, high = np.quantile(top[picks].sum(1) / bottom[picks].sum(1), [0.05, 0.95])
    return f"{top.sum() / bottom.sum():.3f} ({low:.3f} to {high:.3f})"


def defaults(directory: str, seconds: float) -> None:
    times = race((512, 6, 1024), {"plain": list, "ours": lambda: [LayerView(directory)]}, 10, seconds)
    plain, ours, run = times["plain"], times["ours"], lv.read_run(directory)
    cost = log_of(run).marks_of(marks.Cost)[-1]
    print(
        f"defaults: step {100 * plain[1:].mean():.1f} ms; ours / plain {ratio(ours[1:], plain[1:])}; "
        f"first 10 steps with compiles {ours[0]:.1f} s against {plain[0]:.1f} s; "
        f"{len(run.statistic('drift'))} snapshots took {cost.share:.1%} by its own account"
    )


def small(directory: str, seconds: float) -> None:
    contenders: dict[str, Callable[[], list[Any]]] = {
        "plain": list,
        "stock": lambda: [keras.callbacks.TensorBoard(f"{directory}/stock", update_freq="batch")],
        "ours": lambda: [LayerView(f"{directory}/ours")],
    }
    times = {name: own[1:] for name, own in race((32, 2, 32), contenders, 100, seconds / 12).items()}
    each = ", ".join(f"{name} {10 * own.mean():.2f} ms" for name, own in times.items())
    added = ratio(times["ours"] - times["plain"], times["stock"] - times["plain"])
    print(f"small: a step takes {each}; ours adds {added} of what stock adds")


def memory(directory: str, seconds: float) -> None:
    peaks = {}
    for case in ("plain", "light", "snapshot"):
        command = [sys.executable, "-m", "benchmarks.fit", "--peak-of", case]
        peaks[case] = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()[-1]
    print(
        "memory: peak MB with 128 MB of weights: " + ", ".join(f"{case} {mb}" for case, mb in peaks.items())
    )


def peak_of(case: str, directory: str) -> None:
    model, x, y = mlp(2048, 8, 32)
    callbacks = (
        [] if case == "plain" else [LayerView(directory, histogram_freq=case == "snapshot" and "2 steps")]
    )
    model.fit(x[:192], y[:192], batch_size=32, verbose=0, callbacks=callbacks)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main() -> None:
    rows = {"defaults": defaults, "small": small, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(rows))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--quick", action="store_const", const=3, dest="seconds")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in ["peak"] if args.peak_of else args.rows:
        with tempfile.TemporaryDirectory() as directory:
            if args.peak_of:
                peak_of(args.peak_of, directory)
            else:
                print(keras.config.backend(), end=" ", flush=True)
                rows[name](directory, args.seconds)


if __name__ == "__main__":
    main()

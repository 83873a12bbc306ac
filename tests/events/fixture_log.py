"""What the log in format_1/ holds. That log is never written again: releases must go on reading it."""

import numpy as np

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._core.tree import Node
from tb_layerview._recorder import active

MARKS = [
    marks.Note("A note.", "dense", 1),
    marks.Missing("activations", "a reason.", None, 1),
    marks.Gap(1, 2, "a cause."),
    marks.EpochStart(0, 0),
    marks.EpochEnd(2, 0),
    marks.Iterations(0, 0),
    marks.NonFinite(2, "dense", "backward", True, 0, 1),
    marks.Skipped(1),
    marks.Spike(2, "loss", 9.0, 1.0, (1, 2), (1.0, 9.0), ("dense",), ((0.5,), (7.0,)), 0, 1),
    marks.Label("loss", "a label."),
    marks.Cost(2, 0.01, 3.0),
]


def tensors(step):
    kernel = np.random.RandomState(0).standard_normal((20, 10)).astype(np.float32) + step
    return {"dense/kernel": kernel, "dense/bias": np.array([0, 0, 1e-30, 1e6, np.nan if step else 1])}


def draws():
    return np.random.RandomState(1).standard_normal((2, 40, 2))


def train(rec, steps):
    for step in steps:
        rec.log_scalars({"loss": 1 / (step + 1), "exact": float(step)}, step=step)
        for kind in ("weights", "gradients", "updates"):
            rec.log_tensors(tensors(step), kind=kind, step=step)


def write_first_segment(directory):
    with lv.Recorder(directory, config={"lr": 0.1}) as rec:
        session = active.current()
        session.tensors.describe(
            [Node("dense", type="Dense", trainable=True, shape=(None, 10), activation="relu")]
        )
        for mark in MARKS:
            session.writer.mark(mark)
        train(rec, range(4))
        rec.log_epoch({"loss": 0.25}, step=2, split="validation")


def write_draws(directory):
    with lv.Recorder(directory) as rec:
        rec.log_draws({"mu": draws()}, stats={"diverging": draws()[..., 0] > 2})


def write(directory):
    write_first_segment(directory / "training")
    with lv.Recorder(directory / "training", initial_step=2) as rec:
        train(rec, [4])
    write_draws(directory / "sampling")

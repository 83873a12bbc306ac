"""The rules `symmetric-units`, `weight-collapse` and `rounded-updates`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tb_layerview._core import observations as seen
from tb_layerview._core.kinds import GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._core.tree import Node
from tb_layerview._health import onset
from tb_layerview._health.evidence import Evidence, named, of_tensor
from tb_layerview._health.finding import ERROR, WARNING, Fault
from tb_layerview._health.progress import progress_of

SHRUNK = 0.3
"""Of a weight's first RMS."""
GONE = 0.03
LOST = 0.5
"""The share of a weight's elements that have a gradient and stay as they are."""

_LEAST_STEPS = 8
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
"""Between neighbouring numbers, at most, as a share of their size."""


def symmetric_units(run: Evidence) -> Iterator[Fault]:
    latest = {each.model: each for each in run.seen(seen.EqualUnits)}
    equal = {path for each in latest.values() if each.step >= _LEAST_STEPS for path in each.paths}
    has_gradients = len(run.pooled(GRADIENTS).steps) > 0
    for layer, nodes in run.weights_of.items() if equal else ():
        for node in (node for node in nodes if node.path in equal):
            rows = run.rows(node.path, WEIGHTS)
            if not len(rows) or (has_gradients and not len(run.rows(node.path, GRADIENTS))):
                continue
            change = run.words(
                "Start them at random, as with He or Glorot initialization.",
                torch="Keep the default initialization, or use nn.init.kaiming_normal_.",
                keras='Keep the default, or use kernel_initializer="he_normal".',
                optax="Use a random kernel_init, such as lecun_normal().",
            )
            message = (
                f"The weights of {named(layer)} all started equal, so its units are copies of each other. "
                f"They began at {rows['mean'][0]:.3g}, and at step {max(e.step for e in latest.values()):,} "
                f"every unit still has the same ones. {change}"
            )
            yield Fault(ERROR, layer, int(rows.steps[0]), message, of_tensor(node.path, WEIGHTS))


def weight_collapse(run: Evidence) -> list[Fault]:
    nodes = [node for node in map(run.largest_weight, run.layers) if len(node.shape or (1, 1)) > 1]
    tables = [(n, rows) for n in nodes if len(rows := run.rows(n.path, WEIGHTS)) > 1 and rows["rms"][0] > 0]
    if not tables:
        return []
    # Pruning leaves zeros, and the other weights as they were.
    kept = [np.maximum(1 - np.nan_to_num(rows["zeros"][-1] / rows["size"][-1]), 0.01) for _, rows in tables]
    shares = np.array([rows["rms"][-1] / rows["rms"][0] for _, rows in tables]) / np.sqrt(kept)
    middle = int(np.argsort(shares)[(len(shares) - 1) // 2])
    progress, (node, rows) = progress_of(run), tables[middle]
    # A penalty is part of the loss, which then falls as the weights go.
    unsure = progress is None or progress.baseline is None
    if shares[middle] > SHRUNK or not ((progress and progress.is_poor) or (unsure and shares[middle] < GONE)):
        return []
    step = int(rows.steps[(rows["rms"] < 0.5 * rows["rms"][0]).argmax()])
    decay = max((each.weight_decay or 0 for each in run.seen(seen.Optimizer)), default=0)
    penalty = run.words("a penalty in the loss", keras="a regularizer")
    cause = f"A weight decay of {decay:g}" if decay > 0.01 else f"Weight decay or {penalty}"
    message = (
        f"{cause} overwhelms the gradient, and the weights shrink towards zero. In "
        f"{np.sum(shares <= SHRUNK)} of {len(shares)} layers they have lost most of their size: the RMS of "
        f"{node.path} went from {rows['rms'][0]:.2g} to {rows['rms'][-1]:.2g}. Make it 100 times smaller."
    )
    return [Fault(ERROR, None, step, message, of_tensor(node.path, WEIGHTS))]


def rounded_updates(run: Evidence) -> Iterator[Fault]:
    nodes = [(layer, node) for layer, own in run.weights_of.items() for node in own]
    stuck = [
        (layer, n, share) for layer, n in nodes if n.type in _SPACING and (share := _lost(run, layer, n))
    ]
    size = sum(node.params or 0 for _, node in nodes)
    severity = ERROR if sum(node.params or 0 for _, node, _ in stuck) >= size / 2 else WARNING
    change = run.words(
        "Keep the weights in float32, and compute in 16 bits.",
        torch="Keep the weights in float32, and use torch.autocast.",
        keras='Use a "mixed_" dtype policy, which keeps the weights in float32.',
        optax="Keep param_dtype in float32.",
    )
    for layer, node, share in sorted(stuck, key=lambda each: -each[2]):
        weights = run.rows(node.path, WEIGHTS)
        message = (
            f"The updates of {node.path} are too small for {node.type}, and are rounded away. {share:.0%} "
            "of its elements have a gradient and stay bit for bit, since numbers of their size, "
            f"{weights['rms'][0]:.2g}, lie up to {weights['rms'][0] * _SPACING[node.type or '']:.1g} apart. "
            f"{change}"
        )
        step = int(run.rows(node.path, UPDATES).steps[0])
        yield Fault(severity, layer, step, message, of_tensor(node.path, UPDATES))


def _lost(run: Evidence, layer: str, node: Node) -> float:
    """By the snapshot that lost least, so that the end of a decay is no fault. 0 if it is under the limit."""
    weights, gradients, updates = (run.rows(node.path, kind) for kind in (WEIGHTS, GRADIENTS, UPDATES))
    steps, at_gradients, at_updates = np.intersect1d(gradients.steps, updates.steps, return_indices=True)
    pushed = (gradients["size"] - gradients["zeros"])[at_gradients]
    moved = (updates["size"] - updates["zeros"])[at_updates]
    if not len(weights) or not onset.long_enough(steps[pushed > 0]) or run.warming_up(layer):
        return 0.0
    # Stochastic rounding and compensated sums move a weight rarely, but far enough in the end.
    travelled = weights["drift"][-1] > 2 * _SPACING[node.type or ""] * weights["l2"][-1]
    share = float(1 - np.max(moved[pushed > 0] / pushed[pushed > 0]))
    progress = progress_of(run)
    return share if share >= LOST and (not travelled or (progress and progress.is_poor)) else 0.0

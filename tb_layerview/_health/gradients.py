"""The rules `exploding-gradient` and `vanishing-gradient`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks, paths
from tb_layerview._core.kinds import GRADIENTS
from tb_layerview._health import onset
from tb_layerview._health.evidence import Evidence, Floats, named, of_tensor
from tb_layerview._health.finding import ERROR, WARNING, Fault
from tb_layerview._health.progress import progress_of
from tb_layerview._health.stagnation import has_wrong_sign

GROWTH = 100.0
"""Of the global norm, over its level at the start, which counts as at least 1."""
DEPTH_GAIN = 1e3
"""Of activations on the way forward, or of gradients on the way back."""
LARGE_RMS = 1.0
FIRST_NORM = 1e5
"""Times the first loss, which counts as at least 1."""
FADED = 1e-4
"""A layer's gradient RMS over the largest layer's, where all layers before it are as low."""
FADED_ALONE = 1e-7
NEGLIGIBLE_RMS = 1e-9

_STEPS_IN_A_ROW = 5
_GRADUAL_STEPS = 40
_SNAPSHOTS_IN_A_ROW = 2


def exploding_gradient(run: Evidence) -> list[Fault]:
    found = [fault for model in {"": None, **run.norm_names} for fault in _over_time(run, model)]
    # The whole run's norm and a model's tell of the same explosion.
    found.sort(key=lambda fault: (fault.severity != ERROR, fault.step))
    return found[:1] or _over_depth(run) or _at_first(run)


def _over_time(run: Evidence, model: str) -> list[Fault]:
    pooled, points = run.pooled(GRADIENTS), run.scalar(run.norm_names.get(model))
    steps, norms, needed = points.steps, points.values, _STEPS_IN_A_ROW
    if len(points) <= len(pooled.steps):
        if model:
            return []
        steps, norms, needed = pooled.steps, np.sqrt(np.nansum(pooled.norm**2, axis=0)), _SNAPSHOTS_IN_A_ROW
    if len(norms) < 2:
        return []
    usual = float(np.median(norms[: min(5, max(len(norms) // 10, 1))]))
    high = norms > GROWTH * max(usual, 1.0)
    start = onset.stretch(high, needed)
    fatal = run.broken_at is not None and bool(high[-1])
    if start is None and fatal:
        start = len(high) - int(high[::-1].argmin())
    if start is None or (not fatal and _is_sharpening(run, steps, norms, start)):
        return []
    step, path = int(steps[start]), _grew_most(run, int(steps[start]))
    if not paths.is_within(path or "", model):
        path = model
    clip = run.words(
        "gradient clipping",
        torch="clip_grad_norm_",
        keras="global_clipnorm",
        optax="optax.clip_by_global_norm",
    )
    clip = "a warm-up" if run.clipped_by(step) > 1 else clip
    where = f", most of all in {named(path)}" if path else ""
    message = (
        "The gradient explodes, most likely because the updates are too large. Its norm grew from "
        f"{usual:.3g} to {norms[start]:.3g} by step {step:,}{where}, and reached {norms.max():.3g}. Try a "
        f"lower learning rate, {clip}, or smaller initial weights."
    )
    severity, details = ERROR if fatal or high[-1] else WARNING, {"scalar": run.norm_names.get(model)}
    return [Fault(severity, path, step, message, details)]


def _is_sharpening(run: Evidence, steps: NDArray[np.int64], norms: Floats, start: int) -> bool:
    """As a likelihood's variance shrinks, its gradient grows slowly and the loss goes on falling."""
    progress, tenth = progress_of(run), int((norms > norms[start] / 10).argmax())
    if progress is None or steps[start] - steps[tenth] < _GRADUAL_STEPS or has_wrong_sign(run):
        return False
    before = progress.levels[: max(int(progress.steps.searchsorted(steps[tenth])), 1)]
    return bool(progress.late < before.min() - 0.2 * abs(progress.first))


def _grew_most(run: Evidence, step: int) -> str | None:
    """By the steps that the recorder kept around a jump, or else by the next snapshot."""
    layers: Sequence[str]
    for mark in run.log.marks_of(marks.Spike):
        if step in mark.steps[1:] and mark.paths:
            layers, before, after = mark.paths, mark.norms[0], mark.norms[mark.steps.index(step)]
            break
    else:
        pooled = run.pooled(GRADIENTS)
        at = int(pooled.steps.searchsorted(step))
        if not 0 < at < len(pooled.steps):
            return None
        layers, before, after = run.layers, tuple(pooled.norm[:, 0]), tuple(pooled.norm[:, at])
    layer = int(np.nan_to_num(np.subtract(after, before)).argmax())
    return layers[layer] or None if after[layer] > 10 * before[layer] else None


def _over_depth(run: Evidence) -> list[Fault]:
    """Gradients that are huge from the start, because each layer multiplies them."""
    pooled = run.pooled(GRADIENTS)
    first = pooled.steps[:_SNAPSHOTS_IN_A_ROW].tolist()
    rms = np.nan_to_num(pooled.rms[:, : len(first)]) * [run.clipped_by(step) for step in first]
    if not rms.size or rms[:, 0].max() < LARGE_RMS:
        return []
    worst = int(rms[:, 0].argmax())
    backward = rms[worst, 0] / rms[-1, 0] if rms[-1, 0] else 0.0
    spreads = [rows["std"][0] for node, rows in run.outputs if node.path in run.weights_of]
    forward = np.nanmax(spreads) / max(spreads[0], 1.0) if spreads and spreads[0] > 0 else 0.0
    if max(forward, backward) < DEPTH_GAIN or not np.all(rms[worst, :_SNAPSHOTS_IN_A_ROW] >= LARGE_RMS):
        return []
    path, step = run.layers[worst], int(pooled.steps[0])
    gain = (
        f"activations grow {forward:,.0f} times on their way through the model"
        if forward >= backward
        else f"that is {backward:,.0f} times the last layer's"
    )
    message = (
        "The initial weights are too large, so the gradient explodes through the layers. "
        f"The gradient RMS of {named(path)} is {rms[worst, 0]:.3g} from the first snapshot, at step "
        f"{step:,}, and {gain}. Try smaller initial weights (He or Glorot), or normalization layers."
    )
    details = of_tensor(run.largest_weight(path).path, GRADIENTS, "gradient_peak")
    return [Fault(ERROR if run.broken_at else WARNING, path, step, message, details)]


def _at_first(run: Evidence) -> list[Fault]:
    """A recurrent layer multiplies its gradient within itself, where no other layer shows the growth."""
    pooled, name = run.pooled(GRADIENTS), run.norm_names.get("")
    if not is_at_first(run):
        return []
    norms = run.scalar(name)
    path = run.layers[int(np.nan_to_num(pooled.norm[:, 0]).argmax())] if len(pooled.steps) else None
    message = (
        f"The initial weights are too large, so the gradient explodes. Its norm is {norms.values[0]:.3g} "
        f"before any update, for a loss of {run.loss.values[0]:.3g}. Try smaller or orthogonal initial "
        "weights, and gradient clipping."
    )
    return [Fault(ERROR, path, int(norms.steps[0]), message, {"scalar": name})]


def is_at_first(run: Evidence) -> bool:
    """Whether the gradient had exploded before any update could be the cause."""
    norms, losses = run.scalar(run.norm_names.get("")).values, run.loss.values
    return bool(
        run.has_start and len(norms) and len(losses) and norms[0] > FIRST_NORM * max(abs(losses[0]), 1)
    )


def vanishing_gradient(run: Evidence) -> list[Fault]:
    pooled = run.pooled(GRADIENTS)
    rms = np.nan_to_num(pooled.touched_rms)
    if not rms.any():
        return []
    if rms.max() < NEGLIGIBLE_RMS and onset.long_enough(pooled.steps):
        step = int(pooled.steps[0])
        message = (
            "The loss or the initial weights are far too small, so there is hardly any gradient. "
            f"No layer's gradient RMS has passed {rms.max():.2g} since step {step:,}. Check the scale of the "
            "loss and of the initial weights."
        )
        return [Fault(WARNING, None, step, message, {"scalar": run.norm_names.get("")})]

    ratios = rms / rms.max(axis=0)
    found: dict[int, Fault] = {}
    limit = FADED
    for layer, path in enumerate(run.layers):
        # A gradient of exactly zero is cut off, not small.
        seen = rms[layer] > 0
        if not seen.any():
            continue
        start = onset.lasting(pooled.steps[seen], ratios[layer, seen] < limit)
        # A softmax or a normalization cancels a bias before it, which leaves its gradient to rounding.
        if start is None or (_is_a_bias(run, path) and not found):
            # Past the faded front, low ones are common: attention's queries, gates, norms.
            limit = FADED_ALONE
            continue
        step, at = int(pooled.steps[seen][start]), int(np.flatnonzero(seen)[-1])
        message = (
            f"The layers after {named(path)} pass almost no gradient back to it. It has vanished since step "
            f"{step:,}: its RMS is "
            f"{rms[layer, at]:.2g}, against {rms[:, at].max():.2g} in {run.layers[rms[:, at].argmax()]}. "
            "Try residual connections, normalization, ReLU in place of sigmoid or tanh, or larger initial "
            "weights in the layers after it."
        )
        details = of_tensor(run.largest_weight(path).path, GRADIENTS, "gradient_norm")
        found[layer] = Fault(WARNING, path, step, message, details)
    if not found:
        return []
    depth = -np.log(np.where(ratios[:, -1] > 0, ratios[:, -1], 1.0))
    last, faintest = max(found), max(found, key=depth.__getitem__)
    # Where one place takes most of the gradient, the layer just before it is the one to look at.
    cliff = last + 1 < len(depth) and depth[last] - depth[last + 1] > depth[faintest] / 2
    return [found.pop(last if cliff else faintest), *found.values()]


def _is_a_bias(run: Evidence, layer: str) -> bool:
    return all(node.path.endswith("bias") for node in run.weights_of[layer])

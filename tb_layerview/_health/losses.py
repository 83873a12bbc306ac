"""The rules `loss-spike` and `overfitting`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks
from tb_layerview._core.series import Series
from tb_layerview._health.evidence import Evidence, Floats
from tb_layerview._health.finding import WARNING, Finding, first_of

JUMP = 3.0
"""A spike is this many times the recent median, and this many times as far above it as any recent loss."""
LARGE_JUMP = 20.0
GRADIENT_MOVED = 3.0
RISE = 0.2
"""Of the validation loss over its best; also, how far the training loss must have fallen since."""
LEAST_RISE = 0.1
"""As a share of the first validation loss, so that a rise from 0.01 to 0.02 does not count."""

_HISTORY = 48
_BLOCK = 8
_MOST_CANDIDATES = 2000
_LONG_RUN = 1000
_RARE_RISES = 20
_PASSES = 3


def loss_spike(run: Evidence) -> list[Finding]:
    points = run.scalar(run.loss_name)
    recorded = run.log.marks_of(marks.Spike)
    spikes = dict(_jumps(points, run.log.resumes))
    found = []
    for at in sorted(spikes, key=lambda at: spikes[at] - points.values[at]):
        step = int(points.steps[at])
        mark = min((m for m in recorded if step in m.steps), key=lambda m: abs(m.step - step), default=None)
        path, moved = _moved_first(mark, step) if mark else (None, "")
        message = (
            f"The {run.loss_name} jumped from about {spikes[at]:.3g} to {points.values[at]:.3g} at step "
            f"{step:,}{_batch(run, mark, step)}.{moved} Look at that batch's data; if it is sound, try "
            "gradient clipping or a lower learning rate."
        )
        found.append(Finding("loss-spike", WARNING, path, step, message))
    return first_of(found)


def _jumps(points: Series, resumes: list[int]) -> list[tuple[int, float]]:
    """The index of each spike's first point, and the median loss before it."""
    values = points.values
    if len(values) <= _BLOCK:
        return []
    # Block minima rule out nearly all points of a long run at once.
    floors = np.minimum.reduceat(np.abs(values), np.arange(0, len(values), _BLOCK))
    ratios = values[_BLOCK:] / np.repeat(floors, _BLOCK)[: len(values) - _BLOCK]
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    excess = values[_BLOCK:] - np.repeat(peaks, _BLOCK)[: len(values) - _BLOCK]
    candidates = np.flatnonzero((ratios >= JUMP) & (excess > 0))
    candidates = np.sort(candidates[np.argsort(-excess[candidates])[:_MOST_CANDIDATES]]) + _BLOCK
    at_first = float(np.median(values[:_BLOCK]))
    # The longer a run, the further its noise reaches now and then.
    rare = 2 * np.sort(np.nan_to_num(ratios))[-_RARE_RISES] if len(values) > _LONG_RUN else 0.0
    jumps: list[tuple[int, float]] = []
    for at in candidates.tolist():
        recent, value = values[max(at - _HISTORY, 0) : at], values[at]
        usual = float(np.median(recent))
        jump = min(value / abs(usual), (value - usual) / (np.sort(recent)[-2] - usual)) if usual else 0.0
        # Near zero a loss is noisy, so a spike must undo a good part of the training, or be huge.
        matters = value >= at_first / 2 or (jump >= LARGE_JUMP and value >= at_first / LARGE_JUMP)
        new_phase = any(points.steps[at - len(recent)] <= step < points.steps[at] for step in resumes)
        unusual = jump >= LARGE_JUMP or (jump >= JUMP and ratios[at - _BLOCK] >= rare)
        if unusual and matters and not new_phase and not (jumps and at - jumps[-1][0] <= _BLOCK):
            jumps.append((at, usual))
    return jumps


def _batch(run: Evidence, mark: marks.Spike | None, step: int) -> str:
    if mark and mark.batch is not None and mark.epoch is not None and mark.step == step:
        epoch, batch = mark.epoch, mark.batch
    elif starts := [start for start in run.log.marks_of(marks.EpochStart) if start.step < step]:
        epoch, batch = starts[-1].epoch, step - starts[-1].step - 1
    else:
        return ""
    return f", on batch {batch:,} of epoch {epoch:,} (both counted from 0)"


def _moved_first(mark: marks.Spike, step: int) -> tuple[str | None, str]:
    norms = np.array(mark.norms, np.float64).reshape(len(mark.steps), len(mark.paths))
    norms = np.nan_to_num(norms[: mark.steps.index(step) + 1])
    calm = len(norms) // 2
    if not calm or not mark.paths:
        return None, ""
    usual = norms[:calm].max(axis=0)
    ratios = np.where(usual > 0, norms[calm:] / usual, 0)
    at = len(ratios) - 1
    # Only a rise that runs on into the spike is its beginning.
    while at and ratios[at - 1].max() >= GRADIENT_MOVED:
        at -= 1
    layer = int(ratios[at].argmax())
    if ratios[at, layer] < GRADIENT_MOVED or not mark.paths[layer]:
        return None, ""
    return mark.paths[layer], (
        f" The gradient of {mark.paths[layer]} moved first, to {ratios[at, layer]:,.0f} times its recent "
        f"peak at step {mark.steps[calm + at]:,}."
    )


def overfitting(run: Evidence) -> list[Finding]:
    held_out = run.scalar(run.loss_name, "validation", "epoch")
    if not len(held_out):
        held_out = run.scalar(run.loss_name, "validation")
    steps = np.unique(held_out.steps)
    trained = run.scalar(run.loss_name, view="epoch")
    if not len(trained):
        trained = run.scalar(run.loss_name)
    if len(steps) <= _PASSES or not len(trained):
        return []
    validation, training = _means_up_to(held_out, steps), _means_up_to(trained, steps)
    best = int(validation.argmin())
    rise = np.median(validation[-_PASSES:]) - validation[best]
    before = training[best] if np.isfinite(training[best]) else trained.values[0]
    if not (
        rise > max(RISE * abs(validation[best]), LEAST_RISE * abs(validation[0]))
        and training[-1] < min(before - RISE * abs(before), validation[-1])
    ):
        return []
    step = int(steps[best])
    message = (
        f"The validation {run.loss_name} was lowest at step {step:,}, and has risen from "
        f"{validation[best]:.3g} to {validation[-1]:.3g} while the training {run.loss_name} fell from "
        f"{before:.3g} to {training[-1]:.3g}. Stop early, or try more data, augmentation, dropout or weight "
        "decay."
    )
    return [Finding("overfitting", WARNING, None, step, message)]


def _means_up_to(points: Series, steps: NDArray[np.int64]) -> Floats:
    """For each of `steps`, the mean of the points since the one before; NaN without any."""
    groups, size = steps.searchsorted(points.steps), len(steps) + 1
    means = np.bincount(groups, points.values, size) / np.bincount(groups, minlength=size)
    return means[:-1].astype(np.float64)

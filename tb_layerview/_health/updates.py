"""The rules `update-too-large` and `update-too-small`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.kinds import GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._health import onset
from tb_layerview._health.evidence import Evidence, Floats, named, of_tensor
from tb_layerview._health.finding import ERROR, WARNING, Fault
from tb_layerview._health.progress import progress_of
from tb_layerview._health.stagnation import is_stuck, no_progress, rise_of

LARGE = 0.1
BLOW_UP = 5.0
"""Growth of a layer's largest weight within `BLOW_UP_STEPS`."""
BLOW_UP_STEPS = 50
BLOW_UP_UNSEEN = 20.0
"""The same in a log without updates, whose steps may well be epochs."""
HARMFUL = 0.02
"""A typical layer's updates count as too large from here, if the run has been damaged."""
HARMFUL_UNSEEN = 0.07
"""The same, where the only sign is that it makes no progress."""
GRADIENT_LOST = 30.0
"""The fall of the first layers' share of the gradient, which shows that a model's features are gone."""
SMALL_IN_ALL = 1e-5
SMALL = 1e-7
UNMOVED = 0.005
"""A typical layer's largest update times the run's length, where the loss has gone nowhere."""
SMALLEST_SCALE = 0.05
"""Weights count as at least this large, or every layer that starts at zero would be at fault."""

_FIRST_STEPS = 8  # Adaptive optimizers take their largest steps while their averages fill.
_SNAPSHOTS_IN_A_ROW = 3
_USUAL = 1e-3
_SMALLEST_PRETRAINED = 0.01


def update_too_large(run: Evidence) -> list[Fault]:
    steps, updates, weights = _aligned(run)
    ratios = updates / np.maximum(weights, SMALLEST_SCALE)
    found = []
    for layer, path in enumerate(run.layers):
        seen = updates[layer] > 0
        candidates = [_blow_up(run, layer)]
        high = ratios[layer, seen] > LARGE
        if onset.stretch(high & (steps[seen] > _FIRST_STEPS), _SNAPSHOTS_IN_A_ROW) is not None:
            start = onset.stretch(high, _SNAPSHOTS_IN_A_ROW) or 0
            step, typical = int(steps[seen][start]), float(np.median(ratios[layer, seen][high]))
            text = (
                f"One step changes the weights of {named(path)} by {typical:.0%} of their size, from step "
                f"{step:,}; about 0.1% is usual."
            )
            candidates.append((step, -typical, text))
        if any(candidates):
            found.append((*min(filter(None, candidates)), path))
    faults = [_too_high(run, run.severity, path, step, text) for step, _, text, path in sorted(found)]
    return faults or _destructive(run, steps, updates / np.maximum(weights, _SMALLEST_PRETRAINED))


def _too_high(run: Evidence, severity: str, path: str, step: int, evidence: str) -> Fault:
    rate = run.rate_at(step + BLOW_UP_STEPS)
    cause = f"The learning rate of {rate:.3g} is" if rate else "The learning rate is"
    lower = f"{rate / 10:.1g} or {rate / 100:.1g}" if rate else "one ten times lower"
    message = f"{cause} too high for these weights. {evidence} Try {lower}, or a warm-up."
    return Fault(severity, path, step, message, _proof(run, path))


def _proof(run: Evidence, layer: str) -> dict[str, str | None]:
    return of_tensor(run.largest_weight(layer).path, UPDATES, "update_ratio")


def _destructive(run: Evidence, steps: NDArray[np.int64], ratios: Floats) -> list[Fault]:
    """Updates that a model trained from scratch would bear can wipe out what a pretrained one knows."""
    progress = progress_of(run)
    matrices = [i for i, layer in enumerate(run.layers) if len(run.largest_weight(layer).shape or (1, 1)) > 1]
    if progress is None or progress.keeps_rising or not len(steps) or not matrices or progress.length < 20:
        return []
    typical = np.median(np.nan_to_num(ratios[matrices]), axis=0)
    is_high = progress.late > 0.85 * (progress.baseline or progress.first)
    if rise := rise_of(run):
        limit, until = HARMFUL, rise[0]
        harm = f"from step {until:,} the loss rose from {rise[1]:.3g} to {progress.late:.3g}"
    elif is_high and (lost := _features_lost(run, matrices)):
        limit, until = HARMFUL / 2, lost
        harm = f"from step {until:,} almost no gradient reaches the first layers"
    elif progress.has_unlearned:
        limit, until = HARMFUL_UNSEEN, int(steps[0])
        figures = f"{progress.late:.3g} against {progress.first:.3g}"
        harm = f"the loss has been above its first value ever since: {figures}"
    elif is_stuck(progress) and np.any(typical[steps > _FIRST_STEPS] > HARMFUL / 4):
        limit, until = HARMFUL_UNSEEN, int(steps[-1])
        harm = (
            f"the loss stays at {progress.late:.3g}, that of a constant prediction. If a lower rate leaves "
            "it there, the labels cannot be told from what the model sees of its inputs"
        )
    else:
        return []
    # The snapshots next to the damage, or all of them where it came early.
    at = int(steps.searchsorted(until))
    near = np.arange(max(at - 1, 0) if rise and until > BLOW_UP_STEPS else 0, min(at + 2, len(steps)))
    if not len(high := near[typical[near] > limit]):
        return []
    worst = run.layers[matrices[int(np.nan_to_num(ratios[matrices, high[0]]).argmax())]]
    evidence = (
        f"One step changes a typical layer's weights by {typical[near].max():.1%} of their size, where about "
        f"{_USUAL:.1%} is usual, and {harm}."
    )
    return [_too_high(run, ERROR, worst, min(int(steps[high[0]]), until), evidence)]


def _features_lost(run: Evidence, matrices: list[int]) -> int | None:
    """The step since which the first half of the layers get a far smaller gradient than they did."""
    pooled = run.pooled(GRADIENTS)
    norms = np.nan_to_num(pooled.norm)
    early = np.median(norms[matrices[: max(len(matrices) // 2, 1)]], axis=0) / np.linalg.norm(norms, axis=0)
    start = onset.lasting(pooled.steps, early < np.max(early[:2], initial=0) / GRADIENT_LOST)
    return None if start is None else int(pooled.steps[start])


def _blow_up(run: Evidence, layer: int) -> tuple[int, float, str] | None:
    """Huge steps soon make the weights so large that the ratio looks normal again."""
    weight = run.largest_weight(run.layers[layer])
    rows = run.rows(weight.path, WEIGHTS)
    steps, rms = rows.steps, rows["rms"]
    earlier = steps.searchsorted(steps - BLOW_UP_STEPS)
    # A gain that starts at zero is on its way to about 1.
    floor = 1 / BLOW_UP if np.any(rms[:1] < SMALLEST_SCALE / 10) else SMALLEST_SCALE
    growth = rms / np.maximum(rms[earlier], floor)
    blown = growth > (BLOW_UP if len(run.pooled(UPDATES).steps) else BLOW_UP_UNSEEN)
    # A lone scale or offset may well travel that far.
    if not blown.any() or (weight.params or 0) < 16:
        return None
    at = int(blown.argmax())
    base = int(earlier[at])
    start = base + int((rms[base : at + 1] > 1.5 * max(rms[base], floor)).argmax())
    text = (
        f"Updates blew up the weights of {named(run.layers[layer])}: their RMS went from {rms[base]:.2g} at "
        f"step {steps[base]:,} to {rms[at]:.2g} at step {steps[at]:,}."
    )
    return int(steps[start]), -float(rms[start] / max(rms[base], floor)), text


def update_too_small(run: Evidence) -> list[Fault]:
    """Judged by a layer's largest update of the whole run, so that decay of the rate is no fault."""
    steps, updates, weights = _aligned(run)
    if not onset.long_enough(steps):
        return []
    ratios = updates / weights
    peaks = np.where(np.isfinite(ratios), ratios, 0).max(axis=1)
    judged = np.array([not run.warming_up(path) for path in run.layers], bool)
    if not peaks[judged].any():
        return []  # No update at all is for `not-learning` to judge, from the weights.
    step = int(steps[0])
    unmoved = np.median(peaks[peaks > 0]) * run.log.last_step < UNMOVED and no_progress(run)
    is_slow = peaks.max() < SMALL_IN_ALL or (unmoved and peaks.max() < _USUAL / 10)
    if is_slow and not run.loss_fell and run.has_start:
        message = (
            "The learning rate is far too low. "
            f"No layer has changed by more than {peaks.max():.2g} of its size in one step, from step "
            f"{step:,} on; about 0.001 is usual. Try a higher learning rate."
        )
        return [Fault(WARNING, None, step, message, {"scalar": next(iter(run.rate_names), None)})]

    # Against its gradient, so that a layer which has little to learn is not taken for a slow one.
    rates = _rates(run)
    found = []
    for layer in sorted(np.flatnonzero(judged & (peaks > 0) & (peaks < SMALL)), key=peaks.__getitem__):
        if not rates[layer] >= 0.01 * np.nanmax(rates, initial=0):
            path = run.layers[layer]
            message = (
                f"The learning rate of {named(path)} is far too low. "
                f"One step changes its weights by at most {peaks[layer]:.2g} of their size, "
                f"from step {step:,} on, which float32 can barely hold. Give it a higher learning rate, or "
                "freeze it."
            )
            found.append(Fault(WARNING, path, step, message, _proof(run, path)))
    return found


def _rates(run: Evidence) -> Floats:
    """For each layer, its largest update over its largest gradient; NaN without gradients."""
    updates, gradients = (
        np.nan_to_num(run.pooled(kind).norm).max(axis=1, initial=0) for kind in (UPDATES, GRADIENTS)
    )
    return np.where(gradients > 0, updates / gradients, np.nan)


def _aligned(run: Evidence) -> tuple[NDArray[np.int64], Floats, Floats]:
    """The steps with updates, and the RMS of the updates and of the weights last seen by then."""
    updates, weights = run.pooled(UPDATES), run.pooled(WEIGHTS)
    if not len(weights.steps):
        return updates.steps, updates.rms, np.full_like(updates.rms, np.nan)
    at = np.maximum(weights.steps.searchsorted(updates.steps, "right") - 1, 0)
    return updates.steps, updates.rms, weights.rms[:, at]

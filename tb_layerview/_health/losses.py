"""The rule `loss-spike`."""

from __future__ import annotations

import numpy as np

from tb_layerview._core import marks, observations, series
from tb_layerview._core.series import Series
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import WARNING, Fault

JUMP = 3.0
"""A spike is this many times the recent median, and this many times as far above it as any recent loss."""
LARGE_JUMP = 20.0
CLEAR_JUMP = 8.0
NEW_HIGH = 1.3
"""Times the run's earlier peaks, for a spike under `CLEAR_JUMP`."""
BLOW = 5.0
"""Times the first loss."""
GRADIENT_MOVED = 3.0

_HISTORY = 48
_BLOCK = 8
_MOST_CANDIDATES = 2000
_LONG_RUN = 1000
_RARE_RISES = 20


def loss_spike(run: Evidence) -> list[Fault]:
    several = len(run.loss_names) > 1
    found = [each for name in run.loss_names for each in _spikes(run, name, LARGE_JUMP if several else JUMP)]
    # The losses of rivals trade places by design.
    return [] if several and run.has_rivals else (found)


def _spikes(run: Evidence, name: str, least: float) -> list[Fault]:
    points = _by_share(run, run.scalar(name))
    recorded = run.log.marks_of(marks.Spike)
    # Without its start, a run has no loss to tell a spike from the noise near zero by.
    spikes = dict(_jumps(points, run.log.resumes, least if run.has_start else LARGE_JUMP))
    found = []
    for at in sorted(spikes, key=lambda at: spikes[at] - points.values[at]):
        step = int(points.steps[at])
        mark = min((m for m in recorded if step in m.steps), key=lambda m: abs(m.step - step), default=None)
        path, moved = _moved_first(mark, step) if mark else (None, "")
        # The recorder's own figure, where there is one, is what the tab's view of the spike gives.
        is_own = mark is not None and mark.step == step and np.isclose(mark.value, points.values[at])
        usual = mark.baseline if mark and is_own and mark.cause == "loss" else spikes[at]
        message = (
            f"A bad batch, or one update too large, made the {name} spike. It jumped from about "
            f"{usual:.3g} to {points.values[at]:.3g} at step {step:,}{_batch(run, mark, step)}.{moved} "
            "Look at that batch's data; if it is sound, try gradient clipping or a lower learning rate."
        )
        found.append(Fault(WARNING, path, step, message, {"scalar": name}))
    return found


def is_a_blow(run: Evidence, step: int) -> bool:
    """Whether the loss leapt far above its start out of calm, so that the batch and no update did it."""
    at = int(run.loss.steps.searchsorted(step))
    if at >= len(run.loss) or not run.loss.values[at] > BLOW * abs(run.loss.values[0]):
        return False
    before = [run.scalar(name) for name in (run.norm_names.get(""), *run.rate_names)]
    recent = [points.values[points.steps < step][-_HISTORY:] for points in before]
    return all(len(values) > _BLOCK and values[-4:].max() <= 2 * values[:-4].max() for values in recent)


def _by_share(run: Evidence, points: Series) -> Series:
    """A small batch is passed over, unless its examples would have made a spike of a full one too."""
    kept = np.ones(len(points), bool)
    for batch in run.seen(observations.SmallBatch):
        at = int(points.steps.searchsorted(batch.step))
        if 0 < at < len(points) and points.steps[at] == batch.step:
            usual = abs(float(np.median(points.values[max(at - _HISTORY, 0) : at])))
            rise = (points.values[at] - usual) * batch.examples / max(batch.usual, 1)
            kept[at] = rise > max(LARGE_JUMP * usual, abs(points.values[0]) / 2)
    return series.select(points, kept)


def _jumps(points: Series, resumes: list[int], least: float) -> list[tuple[int, float]]:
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
        # A few confident errors in one batch bring a trained model's loss back to where it began.
        stands_out = jump >= CLEAR_JUMP or value > NEW_HIGH * np.quantile(peaks[: at // _BLOCK], 0.95)
        unusual = jump >= LARGE_JUMP or (jump >= least and ratios[at - _BLOCK] >= rare and stands_out)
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

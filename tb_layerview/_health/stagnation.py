"""The rules `loss-rising` and `no-progress`."""

from __future__ import annotations

import numpy as np

from tb_layerview._core import observations as seen
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import ERROR, WARNING, Fault
from tb_layerview._health.progress import Progress, progress_of

FAR_ABOVE = 1.8
"""Times the best loss."""
WITHOUT_BASELINE = 20.0
"""Times the first loss, where it is not known what the loss of a useless model is."""
FLAT = 0.04
"""The most by which a loss that stays may fall over the last two thirds of a run."""

_RISEN_FOR = 10
_STEPS, _STEPS_WHILE_GOING = 100, 300


def loss_rising(run: Evidence) -> list[Fault]:
    progress = progress_of(run)
    if progress is None or progress.length < 2 * _RISEN_FOR:
        return []
    details = {"scalar": run.loss_names[0]}
    if has_wrong_sign(run):
        message = (
            "The loss has the wrong sign, so training makes the model worse. It is negative and falls "
            f"without bound, from {progress.first:.3g} to {progress.late:.3g}. Remove the minus sign before "
            "it."
        )
        return [Fault(ERROR, None, int(progress.steps[0]), message, details)]
    climbs = progress.climbs_from_baseline and progress.length >= _STEPS and run.has_start
    if (rise := rise_of(run)) is None and not climbs:
        return []
    step, best = rise or (int(progress.steps[0]), progress.first)
    rate = run.rate_at(step)
    too_high = f"the learning rate of {rate:.3g} is too high" if rate else "the learning rate is too high"
    cause, check = f"Training has undone itself, most likely because {too_high}", "what changed at that step"
    if progress.keeps_rising or rise is None:
        cause, check = f"The loss has the wrong sign, or {too_high}", "that the loss is minimized"
    message = (
        f"{cause}. From step {step:,} the loss rose from {best:.3g} to {progress.late:.3g}, and it stays "
        f"there. Check {check}, and try a rate ten times lower."
    )
    return [Fault(ERROR, None, step, message, details)]


def has_wrong_sign(run: Evidence) -> bool:
    """No cross-entropy or distance is negative. Other losses are, but they do not grow a hundredfold."""
    progress, calls = progress_of(run), run.seen(seen.Loss)
    if progress is None or run.has_rivals or not np.all(run.loss.values < 0):
        return False
    known = bool(calls) and all(call.measures != seen.OTHER for call in calls)
    steady = progress.late < 1.2 * progress.level(0.4, 0.6) < 1.4 * progress.level(0.1, 0.3)
    return steady and progress.late < (3 if known else 100) * progress.first


def rise_of(run: Evidence) -> tuple[int, float] | None:
    """The step from which the loss is far above its best, and that best."""
    progress = progress_of(run)
    if progress is None or run.has_rivals or run.loss.values.min() < 0:
        return None
    start = float(np.median(run.loss.values[:3])) if run.has_start else np.inf
    start = min(start, max(progress.first, progress.baseline or progress.first)) if run.has_start else start
    levels, best = progress.levels, min(float(progress.levels.min()), start)
    least = 0.6 * progress.baseline if progress.baseline else WITHOUT_BASELINE * progress.first
    high = levels > np.sqrt(FAR_ABOVE) * max(best, least / FAR_ABOVE)
    if progress.late < max(FAR_ABOVE * best, least) or not high[-1]:
        return None
    block = len(high) - int(high[::-1].argmin()) if not high.all() else 0
    since = levels[block:]
    # A harder task or a spike is followed by a recovery.
    recovering = np.mean(since[-max(len(since) // 3, 1) :]) < 0.8 * np.mean(since[: max(len(since) // 3, 1)])
    if len(since) < len(levels) / 7 or (recovering and progress.late < 0.9 * (progress.baseline or 0)):
        return None
    later = run.loss.steps >= progress.steps[max(block - 1, 0)]
    above = run.loss.values[later] > np.sqrt(best * min(progress.late, 4 * max(best, least)))
    step = int(run.loss.steps[later][above.argmax()])
    # What a resume has brought about is for `bad-resume` to judge.
    resumed = any(abs(step - resume) <= _RISEN_FOR for resume in run.log.resumes)
    return (step, best) if run.loss.steps[-1] - step >= _RISEN_FOR and not resumed else None


def is_stuck(progress: Progress) -> bool:
    flat = progress.level(2 / 3, 1) > (1 - FLAT) * progress.level(1 / 3, 2 / 3)
    # A loss that starts far too high may take half of the run to come down to a constant prediction's.
    last_third = progress.levels[-len(progress.levels) // 3 :]
    near = np.abs(last_third / (progress.baseline or np.inf) - 1) < FLAT / 2
    return progress.at_baseline and bool(flat or near.all())


def no_progress(run: Evidence) -> list[Fault]:
    progress = progress_of(run)
    if progress is None or progress.length < (_STEPS if run.log.closed else _STEPS_WHILE_GOING):
        return []
    if not is_stuck(progress) or any(map(run.warming_up, run.layers[-1:] or [""])):
        return []
    message = (
        f"The model learns nothing from its inputs. After {progress.length:,} steps the loss is "
        f"{progress.late:.3g}, and a constant prediction has {progress.baseline:.3g}. Check that each label "
        "still belongs to its input after shuffling and loading, and see whether the model can fit a "
        "single batch."
    )
    return [Fault(WARNING, None, int(progress.steps[0]), message, {"scalar": run.loss_names[0]})]

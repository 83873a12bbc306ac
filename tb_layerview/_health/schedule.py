"""The rules `learning-rate` and `bad-resume`."""

from __future__ import annotations

import itertools

import numpy as np

from tb_layerview._core import observations as seen
from tb_layerview._core.series import Series
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import WARNING, Fault
from tb_layerview._health.progress import Progress, progress_of
from tb_layerview._runs.part import Part

ENDED = 0.03
"""Of the rate's peak."""
EARLY = 0.15
"""Of the run."""
NOT_DONE = 0.15
"""Of the first loss, or of a constant prediction's if that is lower."""
FOOT = 0.05
"""Of the rate that a warm-up aims at."""
RATE_JUMP = 2.0

_LEAST_STEPS = 30
_AROUND = 8
"""Steps on each side of a resume."""


def learning_rate(run: Evidence) -> list[Fault]:
    progress, least = progress_of(run), _LEAST_STEPS if run.log.closed else 2 * _LEAST_STEPS
    if progress is None or progress.length < least or not run.has_start:
        return []
    faults = []
    for name in run.rate_names:
        # One that is negative throughout is a logarithm, or a step size that carries the update's sign.
        if len(rate := run.scalar(name)) > 2 and rate.values.max() >= 0:
            found = _ends_early(run, rate, progress) or _never_warm(run, rate, progress)
            if found is None:
                return []  # One part of a model may be meant to rest while another learns.
            faults.append(Fault(WARNING, None, *found, {"scalar": name}))
    return faults[:1]


def _ends_early(run: Evidence, rate: Series, progress: Progress) -> tuple[int, str] | None:
    peak, start = rate.values.max(), min(abs(progress.first), progress.baseline or np.inf)
    end = int(np.flatnonzero(rate.values >= ENDED * peak)[-1]) + 1
    if end == len(rate) or rate.steps[end] - rate.steps[0] > EARLY * progress.length:
        return None
    if progress.late < NOT_DONE * start:
        return None
    step = int(rate.steps[end])
    change = run.words(
        "Give the schedule its length in updates, not in epochs.",
        torch="Call scheduler.step() once an epoch, or give the schedule its length in batches.",
        keras="Give decay_steps in batches, not in epochs.",
        optax="Give the schedule its steps in updates, not in epochs.",
    )
    return step, (
        f"The learning rate's schedule ends long before the run does. The rate falls from {peak:.3g} to "
        f"{rate.values[end]:.2g} by step {step:,} of {rate.steps[-1]:,}, and the loss stays at "
        f"{progress.late:.3g}. {change}"
    )


def _never_warm(run: Evidence, rate: Series, progress: Progress) -> tuple[int, str] | None:
    """A run that is still going may yet end its warm-up."""
    values, last = rate.values, float(rate.values[-1])
    base = next((each.base_rate for each in run.seen(seen.Optimizer) if each.base_rate), None)
    rises = np.diff(values)
    warming = (
        run.log.closed and rises.min() >= 0 and last > values[rate.steps.searchsorted(0.6 * rate.steps[-1])]
    )
    held = not rises.any() and last <= FOOT * (base or 0)
    unfinished = warming and last <= 2 * FOOT * (base or 0) and progress.late > NOT_DONE * abs(progress.first)
    if not (warming or held) or not (progress.is_poor or unfinished):
        return None
    if progress.late > 1.2 * abs(progress.first) or (base and last > 0.5 * base):
        return None
    if not (base or values.any()):
        return int(rate.steps[0]), (
            f"The learning rate is zero. It has been on all {progress.length:,} steps, and the loss has only "
            f"gone from {progress.first:.3g} to {progress.late:.3g}. Check the rate and its schedule."
        )
    aim = f" of the {base:.3g} that it is meant to reach" if base else ""
    change = run.words(
        "Count the warm-up in updates, and keep it to a small part of the run.",
        torch="Call scheduler.step() after every update, and keep the warm-up to a small part of the run.",
    )
    return int(rate.steps[0]), (
        f"The learning rate's warm-up never ends. After {progress.length:,} steps the rate is "
        f"{last:.3g}{aim}, and the loss has only gone from {progress.first:.3g} to {progress.late:.3g}. "
        f"{change}"
    )


def bad_resume(run: Evidence) -> list[Fault]:
    parts = [part for part in run.log.parts if any(key.split == "train" for key in part.scalars)]
    for before, after in itertools.pairwise(parts):
        step = after.start or 0
        if step < 2 * _AROUND or _trainable(before) != _trainable(after):
            continue
        name, rate_jump, lowered = _rate_at_resume(run, step)
        lost = {"weights": _loss_jump(run, step, fully=lowered)}
        if not lowered:
            lost |= {"optimizer's state": _count_reset(before, after), "schedule": rate_jump}
        if signs := {what: sign for what, sign in lost.items() if sign}:
            change = run.words(
                "Save and restore the weights, the optimizer's state and the schedule's count together.",
                torch="Save and load the state_dict() of the model, the optimizer and the scheduler.",
                keras="Resume from keras.models.load_model or BackupAndRestore, and do not compile again.",
                optax="Save and restore opt_state with the params; optimizer.init starts it afresh.",
            )
            message = (
                f"The run was resumed without its {' or its '.join(signs)}. At step {step + 1:,} "
                f"{', and '.join(signs.values())}. {change}"
            )
            proof = name if "schedule" in signs else next(iter(run.loss_names), None)
            return [Fault(WARNING, None, step + 1, message, {"scalar": proof})]
    return []


def _trainable(part: Part) -> set[str]:
    latest = {node.path: node for node in part.nodes}
    return {path for path, node in latest.items() if node.role == "weight" and node.trainable}


def _loss_jump(run: Evidence, step: int, *, fully: bool) -> str | None:
    """A second stage on other data has a higher loss too, so there it must be `fully` back at the start."""
    at = int(run.loss.steps.searchsorted(step, "right"))
    before, after = run.loss.values[max(at - 3 * _AROUND, 0) : at], run.loss.values[at : at + 3]
    if len(before) < 2 or not len(after):
        return None
    first, was, now = float(np.median(run.loss.values[:3])), float(np.median(before)), float(np.median(after))
    had_learned, undone = first - was > 0.2 * abs(first), now - was > (0.85 if fully else 0.6) * (first - was)
    if had_learned and undone and before.max() < now < first + abs(first):
        return f"the loss jumps from {was:.3g} back to {now:.3g}, having started at {first:.3g}"
    return None


def _rate_at_resume(run: Evidence, step: int) -> tuple[str | None, str | None, bool]:
    """Its name, the sign that its schedule began again, and whether it was lowered for a second stage."""
    for name in run.rate_names[:1]:
        points = run.scalar(name)
        before, after = points.values[points.steps <= step], points.values[points.steps > step]
        if len(before) and len(after):
            scheduled = max(before[-1] / before[0], before[0] / before[-1]) > RATE_JUMP
            cycles = np.any(before[1:][before.argmax() :] > RATE_JUMP * before[:-1][before.argmax() :])
            # A restored optimizer keeps its rate for one step, until a new scheduler overwrites it.
            after = after[int(len(after) > 1 and bool(np.isclose(after[0], before[-1], rtol=0.2, atol=0))) :]
            restart = before[:3]
            again = scheduled and not cycles and bool(np.isclose(after[0], restart, rtol=0.2, atol=0).any())
            sign = f"the rate jumps from {before[-1]:.3g} back to {after[0]:.3g}" if again else None
            # A rate that was already falling this fast is following its schedule.
            expected = before[-1] * min(before[-1] / before[-2:][0], 1)
            return name, sign, not again and bool(after.max() < 0.7 * expected)
    return None, None, False


def _count_reset(before: Part, after: Part) -> str | None:
    was, now = ([m for m in part.marks if isinstance(m, seen.Optimizer)] for part in (before, after))
    same = {(each.name, each.model) for each in was}
    if any(each.count == 0 and (each.name, each.model) in same for each in now):
        return "the optimizer counts from 0 again"
    return None

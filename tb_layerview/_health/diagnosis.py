"""Runs every rule, and folds echoes under their causes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._core.kinds import GRADIENTS, WEIGHTS
from tb_layerview._health import (
    data,
    gradients,
    learning,
    loop,
    loss_mismatch,
    losses,
    non_finite,
    precision,
    samplers,
    schedule,
    stagnation,
    units,
    updates,
    validation,
    weights,
)
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import ERROR, SEVERITIES, Fault, Finding, Findings, finding_of, fold
from tb_layerview._health.progress import progress_of
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.run import Run, log_of

_STARVED = ("vanishing-gradient", "not-learning", "update-too-small", "no-progress")
_UNSTEADY = ("loss-rising", "loss-spike", "normalization-gap", "overfitting")
_WRECKED = ("dead-units", "saturated-units", *_UNSTEADY, *_STARVED)
_TOO_LARGE = ("exploding-gradient", "update-too-large")
_LONG_BEFORE = 20
"""Steps."""
_IDLE_STEPS = 100
_SYMPTOMS = (*_TOO_LARGE, "float16-range", *_WRECKED)
RULES: dict[str, tuple[Callable[[Evidence], Iterable[Fault]], tuple[str, ...]]] = {
    "loss-mismatch": (loss_mismatch.loss_mismatch, ("input-scale", "weight-collapse", *_SYMPTOMS)),
    "stale-gradients": (loop.stale_gradients, _SYMPTOMS),
    "replicas-differ": (loop.replicas_differ, ("overfitting", "no-progress")),
    "symmetric-units": (weights.symmetric_units, ("weight-collapse", *_SYMPTOMS)),
    "data-order": (data.data_order, _WRECKED),
    "input-scale": (data.input_scale, _SYMPTOMS),
    "bad-resume": (schedule.bad_resume, ("learning-rate", "loss-spike", "loss-rising")),
    "eval-mode": (loop.eval_mode, _SYMPTOMS),
    "weight-collapse": (weights.weight_collapse, _SYMPTOMS),
    "learning-rate": (schedule.learning_rate, ("rounded-updates", *_STARVED)),
    "rounded-updates": (weights.rounded_updates, ("not-learning", "update-too-small", "no-progress")),
    "exploding-gradient": (gradients.exploding_gradient, ("update-too-large", "float16-range", *_WRECKED)),
    "update-too-large": (updates.update_too_large, ("exploding-gradient", "float16-range", *_WRECKED)),
    "float16-range": (precision.float16_range, _STARVED),
    "non-finite": (lambda run: [run.broken] if run.broken else [], ()),
    "dead-units": (units.dead_units, (*_UNSTEADY, *_STARVED)),
    "saturated-units": (units.saturated_units, _STARVED),
    "loss-rising": (stagnation.loss_rising, _SYMPTOMS),
    "vanishing-gradient": (gradients.vanishing_gradient, ("not-learning", "update-too-small", "no-progress")),
    "not-learning": (learning.not_learning, ("update-too-small", "no-progress")),
    "update-too-small": (updates.update_too_small, ("no-progress",)),
    "normalization-gap": (validation.normalization_gap, ("overfitting",)),
    "no-progress": (stagnation.no_progress, ("dead-units", "loss-spike", "overfitting")),
    "loss-spike": (losses.loss_spike, _SYMPTOMS),
    "overfitting": (validation.overfitting, ()),
    "divergences": (samplers.divergences, ()),
    "not-mixing": (samplers.not_mixing, ("low-ess",)),
    "low-ess": (samplers.low_ess, ()),
}
"""Every rule, causes before their effects, with its function and the rules that may be its echoes.

Nothing explains `non-finite` away: a script that looks for it must find it in the list itself.
"""

_WHOLE_RUN = ("not-mixing", "loss-mismatch", "stale-gradients", "weight-collapse", "normalization-gap")
"""These are verdicts on all of a run, whenever they first showed."""


def diagnose(run: Run) -> list[Finding]:
    """What went wrong in a run, worst first; an empty list if nothing did.

    Points that a resume has replaced are not judged.
    """
    if not isinstance(run, Run):
        raise ArgumentTypeError(
            f"diagnose takes a Run, as in diagnose(read_run(log_dir)); got {type(run).__name__}."
        )
    return Findings(findings_of(log_of(run).current()))


def findings_of(log: RunLog) -> list[Finding]:
    # NaN stands for "not recorded" throughout, and compares as false.
    with np.errstate(all="ignore"):
        run = Evidence(log, non_finite.first(log))
        found = _found(run, RULES)
        causes: list[Finding] = []
        for finding in (found[rule] for rule in _causal_order(run, found) if rule in found):
            for index, cause in enumerate(causes):
                if _explains(run, cause, finding):
                    causes[index] = fold(cause, [finding])
                    break
            else:
                causes.append(finding)
    return sorted(causes, key=lambda finding: SEVERITIES.index(finding.severity))


def resume_findings(log: RunLog) -> list[Finding]:
    """Of the one rule that needs what came before a resume."""
    with np.errstate(all="ignore"):
        return list(_found(Evidence(log, None), ["bad-resume"]).values())


def _found(run: Evidence, rules: Iterable[str]) -> dict[str, Finding]:
    return {rule: finding_of(rule, faults) for rule in rules if (faults := list(RULES[rule][0](run)))}


def _causal_order(run: Evidence, found: Mapping[str, Finding]) -> list[str]:
    order, steps = list(RULES), {rule: finding.step for rule, finding in found.items()}

    def move(rule: str, before: str) -> None:
        order.remove(rule)
        order.insert(order.index(before), rule)

    if "loss-rising" in steps:
        snapshots, rose = run.pooled(WEIGHTS).steps, steps["loss-rising"]
        # Units that were still alive at a snapshot after the loss had risen did not cause that.
        died_later = np.any((rose < snapshots) & (snapshots < steps.get("dead-units", np.inf)))
        progress, blown = progress_of(run), min(steps.get(rule, np.inf) for rule in _TOO_LARGE)
        # Steps in the wrong direction raise the loss long before anything grows large.
        climbs = progress is not None and progress.keeps_rising and blown > rose + _LONG_BEFORE
        if (wrong_sign := climbs or stagnation.has_wrong_sign(run)) or died_later:
            move("loss-rising", before="exploding-gradient" if wrong_sign else "dead-units")
    blow = steps.get("loss-spike")
    if blow is not None and losses.is_a_blow(run, blow):
        later = [rule for rule in _SYMPTOMS if steps.get(rule, -1) >= blow and rule != "loss-spike"]
        move("loss-spike", before="exploding-gradient" if later else "overfitting")
    # With nothing to learn, a model switches units off. That comes late, and leaves some alive.
    dead = found.get("dead-units")
    if dead and dead.severity != ERROR and dead.step > _IDLE_STEPS and "no-progress" in found:
        move("dead-units", before=order[order.index("no-progress") + 1])
    if _only_the_last_layer_swings(run, found):
        move("update-too-large", before="not-learning")
    elif _updates_came_first(run.log, found) and not gradients.is_at_first(run):
        move("update-too-large", before="exploding-gradient")
    return order


def _only_the_last_layer_swings(run: Evidence, found: Mapping[str, Finding]) -> bool:
    """Where the gradient has vanished from the start, the last layer is left to chase each batch alone."""
    large, faded = found.get("update-too-large"), found.get("vanishing-gradient")
    if large is None or faded is None:
        return False
    return large.path == run.layers[-1] and not large.echoes and faded.step == run.pooled(GRADIENTS).steps[0]


def _updates_came_first(log: RunLog, found: Mapping[str, Finding]) -> bool:
    """Large gradients and large updates feed each other; which of them is to be called the cause?"""
    if "optimizer" in log.config:
        # Under Adam and its kin, the size of an update does not follow the gradient's.
        return "sgd" not in str(log.config["optimizer"]).lower()
    return "exploding-gradient" not in found or found["exploding-gradient"].severity != ERROR


def _explains(run: Evidence, cause: Finding, echo: Finding) -> bool:
    if echo.rule not in RULES[cause.rule][1]:
        return False
    if cause.rule == "loss-spike":
        return echo.step >= cause.step and echo.rule != "overfitting" and losses.is_a_blow(run, cause.step)
    if echo.rule == "loss-rising" and cause.rule in _TOO_LARGE:
        return True
    if echo.rule == "no-progress":
        return cause.rule not in ("dead-units", "not-learning") or cause.severity == ERROR
    if echo.rule == "not-learning" and echo.path in run.layers and not _has_gradients(run, echo.path):
        return False  # It is not connected at all, whatever else is wrong.
    if cause.rule in _WHOLE_RUN:
        return True
    steps = run.pooled(WEIGHTS).steps
    if (cause.rule, echo.rule) == ("dead-units", "loss-spike"):
        # The loss jumps when units die. A spike at another time is another matter.
        return echo.step <= cause.step and not np.any((echo.step < steps) & (steps < cause.step))
    if cause.rule == "dead-units" and cause.severity != ERROR:
        return False  # The units that are left still pass a gradient.
    # Some rules see every step and others only snapshots, so the cause may show a snapshot late.
    return cause.step <= max(echo.step, *steps[steps > echo.step][:1], 0)


def _has_gradients(run: Evidence, path: str) -> bool:
    return not np.isnan(run.pooled(GRADIENTS).norm[run.layers.index(path)]).all()

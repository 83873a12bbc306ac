"""Runs every rule, and folds echoes under their causes."""

from __future__ import annotations

import numpy as np

from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._core.kinds import GRADIENTS, WEIGHTS
from tb_layerview._health import gradients, learning, losses, non_finite, precision, samplers, units, updates
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import ERROR, SEVERITIES, Finding, fold
from tb_layerview._runs.log import RunLog
from tb_layerview._runs.run import Run, log_of

_RULES = (
    precision.float16_range,
    gradients.exploding_gradient,
    updates.update_too_large,
    units.dead_units,
    units.saturated_units,
    gradients.vanishing_gradient,
    learning.not_learning,
    updates.update_too_small,
    losses.loss_spike,
    losses.overfitting,
    samplers.divergences,
    samplers.not_mixing,
    samplers.low_ess,
)

_STARVED = ("vanishing-gradient", "not-learning", "update-too-small")
_WRECKED = ("dead-units", "saturated-units", "loss-spike", "overfitting", *_STARVED)
EXPLAINS: dict[str, tuple[str, ...]] = {
    "exploding-gradient": ("update-too-large", "float16-range", *_WRECKED),
    "update-too-large": ("exploding-gradient", "float16-range", *_WRECKED),
    "float16-range": _STARVED,
    "non-finite": (),
    "dead-units": ("loss-spike", *_STARVED),
    "saturated-units": _STARVED,
    "vanishing-gradient": ("not-learning", "update-too-small"),
    "not-learning": ("update-too-small",),
    "update-too-small": (),
    "loss-spike": (),
    "overfitting": (),
    "divergences": (),
    "not-mixing": ("low-ess",),
    "low-ess": (),
}
"""Every rule, causes before their effects, with the rules that may be its echoes.

Nothing explains `non-finite` away: a script that looks for it must find it in the list itself.
"""


def diagnose(run: Run) -> list[Finding]:
    """What went wrong in a run, worst first; an empty list if nothing did.

    Points that a resume has replaced are not judged.
    """
    if not isinstance(run, Run):
        raise ArgumentTypeError(
            f"diagnose takes a Run, as in diagnose(read_run(log_dir)); got {type(run).__name__}."
        )
    return findings_of(log_of(run).current())


def findings_of(log: RunLog) -> list[Finding]:
    # NaN stands for "not recorded" throughout, and compares as false.
    with np.errstate(all="ignore"):
        broken = non_finite.first(log)
        run = Evidence(log, broken.step if broken else None)
        found = [finding for rule in _RULES for finding in rule(run)]
        order = _causal_order(run, found)
        causes: list[Finding] = []
        for finding in sorted([*found, *filter(None, [broken])], key=lambda each: order.index(each.rule)):
            for index, cause in enumerate(causes):
                if _explains(run, cause, finding):
                    causes[index] = fold(cause, [finding])
                    break
            else:
                causes.append(finding)
    return sorted(causes, key=lambda finding: SEVERITIES.index(finding.severity))


def _causal_order(run: Evidence, found: list[Finding]) -> list[str]:
    order = list(EXPLAINS)
    if _only_the_last_layer_swings(run, found):
        order.remove("update-too-large")
        order.insert(order.index("vanishing-gradient") + 1, "update-too-large")
    elif _updates_came_first(run.log, found):
        order.remove("update-too-large")
        order.insert(0, "update-too-large")
    return order


def _only_the_last_layer_swings(run: Evidence, found: list[Finding]) -> bool:
    """Where the gradient has vanished from the start, the last layer is left to chase each batch alone."""
    by_rule = {finding.rule: finding for finding in found}
    large, faded = by_rule.get("update-too-large"), by_rule.get("vanishing-gradient")
    if large is None or faded is None:
        return False
    return large.path == run.layers[-1] and not large.echoes and faded.step == run.pooled(GRADIENTS).steps[0]


def _updates_came_first(log: RunLog, found: list[Finding]) -> bool:
    """Large gradients and large updates feed each other; which of them is to be called the cause?"""
    if "optimizer" in log.config:
        # Under Adam and its kin, the size of an update does not follow the gradient's.
        return "sgd" not in str(log.config["optimizer"]).lower()
    return not any(each.rule == "exploding-gradient" and each.severity == ERROR for each in found)


def _explains(run: Evidence, cause: Finding, echo: Finding) -> bool:
    if echo.rule not in EXPLAINS[cause.rule]:
        return False
    if cause.rule == "not-mixing":
        return True  # Both are verdicts on the whole chains, whenever they first showed.
    steps = run.pooled(WEIGHTS).steps
    if (cause.rule, echo.rule) == ("dead-units", "loss-spike"):
        # The loss jumps when units die. A spike at another time is another matter.
        return echo.step <= cause.step and not np.any((echo.step < steps) & (steps < cause.step))
    if cause.rule == "dead-units" and cause.severity != ERROR:
        return False  # The units that are left still pass a gradient.
    if echo.rule == "not-learning" and echo.path in run.layers and not _has_gradients(run, echo.path):
        return False  # It is not connected at all, whatever else is wrong.
    # Some rules see every step and others only snapshots, so the cause may show a snapshot late.
    return cause.step <= max(echo.step, *steps[steps > echo.step][:1], 0)


def _has_gradients(run: Evidence, path: str) -> bool:
    return not np.isnan(run.pooled(GRADIENTS).norm[run.layers.index(path)]).all()

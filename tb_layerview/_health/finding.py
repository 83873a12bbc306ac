"""What the rules find."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

ERROR, WARNING = SEVERITIES = ("error", "warning")
"""Worst first."""


@dataclass(frozen=True)
class Finding:
    """Something that went wrong in a run.

    Attributes:
        rule: Such as "dead-units".
        severity: "error" or "warning".
        path: The layer, or None where no single layer is at fault.
        step: Where it began, as closely as the snapshots tell.
        message: The evidence in numbers, and what to try.
        echoes: Further findings that this one explains.
    """

    rule: str
    severity: str
    path: str | None
    step: int
    message: str
    echoes: tuple[Finding, ...] = ()


def fold(cause: Finding, echoes: Sequence[Finding]) -> Finding:
    """`cause` with `echoes` in one flat list under it. It is as severe as the worst of them."""
    flat = [each for echo in echoes for each in (replace(echo, echoes=()), *echo.echoes)]
    severity = min((each.severity for each in (cause, *flat)), key=SEVERITIES.index)
    return replace(cause, severity=severity, echoes=(*cause.echoes, *flat))


def first_of(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for a fault that shows in several places: the first, with the rest as echoes."""
    return [fold(findings[0], findings[1:])] if findings else []

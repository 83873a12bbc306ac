"""The rules `not-mixing`, `low-ess` and `divergences`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tb_layerview._core.draws import Convergence, element_name
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import ERROR, WARNING, Finding, first_of

R_HAT = 1.1
R_HAT_ERROR = 1.5
ESS_A_CHAIN = 50
ESS_ENOUGH = 200
DIVERGENT = 0.002
DIVERGENT_ERROR = 0.1
LEAST_DRAWS = 100
"""Of each chain. Before that the diagnostics are mostly noise."""

_EFFICIENT = 0.25
"""With this much ESS a draw, a chain is only short, as every live run is at first."""


def not_mixing(run: Evidence) -> list[Finding]:
    found = []
    for name, history in _histories(run):
        last = history[-1]
        if last.r_hat > R_HAT:
            step = _since(history, lambda entry: entry.r_hat > R_HAT)
            message = (
                f"The chains disagree about {_element(run, name, last.worst[0])}: R-hat is {last.r_hat:.3g} "
                f"after {last.draws:,} draws each, and above {R_HAT} since step {step:,}. Look at the traces "
                "for separate modes or a stuck chain; try a longer warm-up, or reparameterize."
            )
            severity = ERROR if last.r_hat > R_HAT_ERROR else WARNING
            found.append((-last.r_hat, Finding("not-mixing", severity, None, step, message)))
    return _worst_first(found)


def low_ess(run: Evidence) -> list[Finding]:
    found = []
    for name, history in _histories(run):
        chains, last = run.log.chains.parameter(name).chains, history[-1]

        def is_low(entry: Convergence, chains: int = chains) -> bool:
            limit = min(ESS_A_CHAIN * chains, ESS_ENOUGH, _EFFICIENT * entry.draws * chains)
            return entry.ess_bulk < limit or entry.ess_tail < limit / 2

        if is_low(last):
            message = (
                f"{last.draws * chains:,} draws of {_element(run, name, last.worst[1])} are worth about "
                f"{last.ess_bulk:,.0f} independent ones ({last.ess_tail:,.0f} in the worst tail). Draw more, "
                "tune the step size, or reparameterize."
            )
            found.append((last.ess_bulk, Finding("low-ess", WARNING, None, _since(history, is_low), message)))
    return _worst_first(found)


def divergences(run: Evidence) -> list[Finding]:
    if "diverging" not in run.log.chains.stat_names:
        return []
    flags = run.log.chains.stat("diverging").sampled()
    diverged = flags.values > 0
    count = int(diverged.sum())
    if count < max(DIVERGENT * diverged.size, 2):
        return []
    step, share = int(flags.steps[diverged.any(axis=(0, 2)).argmax()]), count / diverged.size
    message = (
        f"{count:,} of {diverged.size:,} transitions after warm-up diverged ({share:.1%}), the first at step "
        f"{step:,}, so the draws may miss part of the posterior. Try a smaller step size, a higher target "
        "acceptance, or a non-centred parameterization."
    )
    return [Finding("divergences", ERROR if share >= DIVERGENT_ERROR else WARNING, None, step, message)]


def _histories(run: Evidence) -> list[tuple[str, list[Convergence]]]:
    histories = ((name, run.log.chains.convergence(name)) for name in run.log.chains.names)
    return [(name, history) for name, history in histories if history and history[-1].draws >= LEAST_DRAWS]


def _since(history: Sequence[Convergence], holds: Callable[[Convergence], bool]) -> int:
    """The step from which it has held without a break."""
    lapses = np.flatnonzero([not holds(entry) for entry in history])
    return history[int(lapses[-1]) + 1 if len(lapses) else 0].step


def _element(run: Evidence, name: str, position: int) -> str:
    return element_name(name, run.log.chains.parameter(name).shape, position)


def _worst_first(found: list[tuple[float, Finding]]) -> list[Finding]:
    return first_of([finding for _, finding in sorted(found, key=lambda entry: entry[0])])

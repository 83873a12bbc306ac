"""The rules `not-mixing`, `low-ess` and `divergences`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.draws import Convergence, DrawKey, Draws, element_name
from tb_layerview._health.evidence import Evidence
from tb_layerview._health.finding import ERROR, WARNING, Fault
from tb_layerview._runs.chains import Chains

R_HAT = 1.1
R_HAT_ERROR = 1.5
ESS_A_CHAIN = 50
ESS_ENOUGH = 200
DIVERGENT = 0.002
DIVERGENT_ERROR = 0.1
LEAST_DRAWS = 100
"""Of each chain. Before that the diagnostics are mostly noise."""
NEVER_MOVED = 50
"""The fewest draws after which a chain should have moved."""
STOPPED = 100
"""The fewest for which one that did move must stand still. They must be half of all, too."""

_APART = 3
_MOSTLY = 0.9
_EFFICIENT = 0.25
"""With this much ESS a draw, a chain is only short, as every live run is at first."""


def not_mixing(run: Evidence) -> list[Fault]:
    chains = run.log.chains
    # R-hat and ESS cannot judge chains that are not numbers, or that stand still.
    broken = {name: fault for name in chains.names if (fault := _not_finite(chains, name))}
    broken |= {name: fault for name, fault in _standing_still(chains).items() if name not in broken}
    found = [(-np.inf, fault) for fault in broken.values()]
    for name, history in _histories(run):
        last, draws = history[-1], chains.parameter(name)
        if last.r_hat > R_HAT and name not in broken:
            step = _since(history, lambda entry: entry.r_hat > R_HAT)
            chain = _chain_apart(run, name, last.worst[0])
            element = element_name(name, draws.shape, last.worst[0])
            who = "The chains disagree" if chain is None else f"Chain {chain} disagrees with the others"
            message = (
                f"{who} about {element}. R-hat is {last.r_hat:.3g} after "
                f"{last.draws:,} draws each, and above {R_HAT} since step {step:,}. Look at the traces for "
                "separate modes; try a longer warm-up, or reparameterize."
            )
            severity = ERROR if last.r_hat > R_HAT_ERROR else WARNING
            details = _details(name, draws, last.worst[0], chain)
            found.append((-last.r_hat, Fault(severity, None, step, message, details)))
    return _worst_first(found)


def low_ess(run: Evidence) -> list[Fault]:
    found = []
    for name, history in _histories(run):
        last, draws = history[-1], run.log.chains.parameter(name)
        is_low = functools.partial(_is_low, chains=draws.chains)
        if is_low(last):
            position = last.worst[1 if is_low(replace(last, ess_tail=np.inf)) else 2]
            message = (
                f"The chains move too slowly through {element_name(name, draws.shape, position)}. "
                f"{last.draws * draws.chains:,} draws are worth about {last.ess_bulk:,.0f} independent ones "
                f"({last.ess_tail:,.0f} in the worst tail). Draw more, tune the step size, or "
                "reparameterize."
            )
            step, details = _since(history, is_low), _details(name, draws, position, None)
            found.append((last.ess_bulk, Fault(WARNING, None, step, message, details)))
    return _worst_first(found)


def divergences(run: Evidence) -> list[Fault]:
    if "diverging" not in run.log.chains.stat_names:
        return []
    flags = run.log.chains.stat("diverging").sampled()
    diverged = flags.values > 0
    count = int(diverged.sum())
    if count < max(DIVERGENT * diverged.size, 2):
        return []
    step, share = int(flags.steps[diverged.any(axis=(0, 2)).argmax()]), count / diverged.size
    by_chain = diverged.sum(axis=(1, 2))
    chain = int(by_chain.argmax()) if flags.chains > 1 and by_chain.max() >= _MOSTLY * count else None
    message = (
        f"The sampler diverges, so its draws may miss part of the posterior. {count:,} of {diverged.size:,} "
        f"transitions after warm-up did ({share:.1%}), the first at step {step:,}"
        f"{'' if chain is None else f', and {by_chain[chain]:,} of them in chain {chain}'}. Try a smaller "
        "step size, a higher target acceptance, or a non-centred parameterization."
    )
    severity = ERROR if share >= DIVERGENT_ERROR else WARNING
    return [Fault(severity, None, step, message, {"chain": chain})]


def is_suspect(entry: Convergence, chains: int) -> bool:
    """Whether a rule may come to name its worst elements."""
    is_poor = entry.r_hat > R_HAT or _is_low(entry, chains)
    return bool(np.isnan(entry.ess_bulk)) or (is_poor and entry.draws >= LEAST_DRAWS)


def _is_low(entry: Convergence, chains: int) -> bool:
    limit = min(ESS_A_CHAIN * chains, ESS_ENOUGH, _EFFICIENT * entry.draws * chains)
    return entry.ess_bulk < limit or entry.ess_tail < limit / 2


def _chain_apart(run: Evidence, name: str, position: int) -> int | None:
    """The one chain whose mean lies far from the others'."""
    stored = run.log.chains.element(DrawKey(name), position)
    if stored is None or stored.chains < 3:
        return None
    means = stored.sampled().values.mean(axis=(1, 2))
    distances = np.abs(means - np.median(means))
    second, first = np.sort(distances)[-2:]
    return int(distances.argmax()) if first > _APART * second else None


def _histories(run: Evidence) -> list[tuple[str, list[Convergence]]]:
    histories = ((name, run.log.chains.convergence(name)) for name in run.log.chains.names)
    return [(name, history) for name, history in histories if history and history[-1].draws >= LEAST_DRAWS]


def _since(history: Sequence[Convergence], holds: Callable[[Convergence], bool]) -> int:
    """The step from which it has held without a break."""
    lapses = np.flatnonzero([not holds(entry) for entry in history])
    return history[int(lapses[-1]) + 1 if len(lapses) else 0].step


def _worst_first(found: list[tuple[float, Fault]]) -> list[Fault]:
    return [fault for _, fault in sorted(found, key=lambda entry: entry[0])]


def _details(name: str, draws: Draws, position: int | None, chain: int | None) -> dict[str, Any]:
    """Where a finding's evidence lies. `element` is an index into one draw of one chain."""
    index = np.unravel_index(position, draws.shape) if position is not None and draws.shape else None
    return {"parameter": name, "element": index and tuple(map(int, index)), "chain": chain}


def _not_finite(chains: Chains, name: str) -> Fault | None:
    for draws in chains.stored(DrawKey(name)):
        broken = ~np.isfinite(draws.values)
        after_warmup = broken[:, ~draws.warmup]
        if not after_warmup.any():
            continue
        counts = after_warmup.sum(axis=1)
        chain, column = map(int, np.unravel_index(counts.argmax(), counts.shape))
        first = int(broken[chain, :, column].argmax())
        position, step = int(draws.elements[column]), int(draws.steps[first])
        message = (
            f"Chain {chain}'s draws of {element_name(name, draws.shape, position)} are "
            f"{'NaN' if np.isnan(draws.values[chain, first, column]) else 'infinite'}. "
            f"{counts[chain, column]:,} of its {after_warmup.shape[1]:,} after warm-up are not finite, the "
            f"first at step {step:,}{_others(counts.any(axis=1))}; R-hat and ESS say nothing of them. Check "
            "that the log-probability and its gradient are finite at the start, constrain the parameter with "
            "a bijector, or use a smaller step size."
        )
        return Fault(ERROR, None, step, message, _details(name, draws, position, chain))
    return None


def _standing_still(chains: Chains) -> dict[str, Fault]:
    """By parameter. One that is the same constant in every chain, while others move, is so by design."""
    sampled = {name: draws for name in chains.names if len(draws := chains.parameter(name).sampled())}
    # A discrete parameter may well keep its value.
    still = {name: _still_for(draws) for name, draws in sampled.items() if draws.values.dtype.kind == "f"}
    stuck = {
        name: np.where(
            length == len(sampled[name]),
            length >= NEVER_MOVED,
            length >= max(STOPPED, len(sampled[name]) / 2),
        )
        for name, length in still.items()
    }
    wholly = all(flags.all() for flags in stuck.values())
    found = {}
    for name, flags in stuck.items():
        draws = sampled[name]
        by_design = flags.all() and bool((draws.values[:, -1] == draws.values[0, -1]).all())
        if flags.any() and (wholly or not by_design):
            chain = int(np.where(flags, still[name], 0).argmax())
            found[name] = _stuck(chains, name, draws, chain, int(still[name][chain]), flags)
    return found


def _still_for(draws: Draws) -> NDArray[np.int64]:
    """For each chain, how many of its last draws are equal."""
    moved = (draws.values != draws.values[:, -1:]).any(axis=2)[:, ::-1]
    return np.where(moved.any(axis=1), moved.argmax(axis=1), len(draws))


def _stuck(chains: Chains, name: str, draws: Draws, chain: int, length: int, flags: NDArray[Any]) -> Fault:
    step = int(draws.steps[-length])
    cause = "never moved" if length == len(draws) else f"has not moved since step {step:,}"
    rate = ""
    if "acceptance" in chains.stat_names and (accepted := chains.stat("acceptance")).chains == draws.chains:
        rate = f", at a mean acceptance of {accepted.values[chain, -length:].mean():.2g}"
    message = (
        f"Chain {chain} {cause}. Its {'' if length == len(draws) else 'last '}{length:,} draws of {name} "
        f"after warm-up are all the same{rate}{_others(flags)}; an ESS of such draws means nothing. Use a "
        "smaller step size or adapt it, and check that the log-probability and its gradient are finite there."
    )
    return Fault(ERROR, None, step, message, _details(name, draws, None, chain))


def _others(flags: NDArray[Any]) -> str:
    count = int(flags.sum())
    return f" ({count:,} of the {len(flags):,} chains have this fault)" if count > 1 else ""

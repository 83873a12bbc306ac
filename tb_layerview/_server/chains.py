"""Draws and their diagnostics for the Chains view."""

from __future__ import annotations

from typing import Any

import numpy as np

from tb_layerview._core.draws import DrawKey, Draws, element_name
from tb_layerview._runs.chains import Chains
from tb_layerview._server import curves
from tb_layerview._server.frames import Frame
from tb_layerview._server.query import Query, RequestError

SHOWN_CHAINS = 8
_BUCKETS = 400
_BINS = 40
_OUTLYING = 0.002


def outline(chains: Chains) -> dict[str, Any] | None:
    """What stays the same as the chains grow. None for a run without draws."""
    parameters = [
        {"name": name, "shape": draws.shape, "size": draws.size, "elements": draws.elements}
        for name in chains.names
        for draws in [chains.parameter(name)]
    ]
    return {"parameters": parameters, "stats": chains.stat_names} if chains.last_step else None


def summary(query: Query) -> Frame:
    """The latest figures, over all chains."""
    chains = query.log.chains
    keys = [*map(DrawKey, chains.names), *(DrawKey(name, True) for name in chains.stat_names)]
    if not keys:
        return Frame()
    longest = max(map(chains.draws, keys), key=len)
    meta = {
        "chains": longest.chains,
        "draws": np.count_nonzero(~longest.warmup),
        "warmup": np.count_nonzero(longest.warmup),
        "every": int(np.diff(longest.steps[-2:]).max(initial=1)),
        "bfmi": next(reversed(chains.bfmi), None),
        "latest": [entry for name in chains.names for entry in chains.convergence(name)[-1:]],
    }
    if "diverging" in chains.stat_names:
        meta["divergences"] = np.count_nonzero(chains.stat("diverging").sampled().values)
    return Frame(meta)


def trace(query: Query) -> Frame:
    """One element in buckets that keep their extremes. Columns of values are [bucket, chain]."""
    draws, column, meta = _element(query)
    buckets = query.integer("buckets", _BUCKETS, 1, _BUCKETS)
    parts = [
        curves.reduce(draws.steps, values.astype(np.float64), query.window, buckets)
        for values in draws.values[:SHOWN_CHAINS, :, column]
    ]
    columns = {name: parts[0][name] for name in ("first", "last")}
    for name in ("mean", "min", "max", "min_step", "max_step"):
        columns[name] = np.stack([part[name] for part in parts], axis=1)
    columns["nonfinite"] = np.sum([part["nonfinite"] for part in parts], axis=0)
    chains = query.log.chains
    if "diverging" in chains.stat_names:
        flags = chains.stat("diverging").sampled()
        steps = flags.steps[flags.values.any(axis=(0, 2))]
        before, through = steps.searchsorted(columns["first"]), steps.searchsorted(columns["last"], "right")
        columns["diverging"] = (through - before).astype(np.float32)
    return Frame({**meta, "warmup": _warmup_spans(draws)}, columns)


def density(query: Query) -> Frame:
    """Each chain's histogram of the draws on view, without warm-up. `outside` counts those off its ends."""
    draws, column, meta = _element(query)
    first, last = query.window
    chosen = ~draws.warmup & (draws.steps >= first) & (draws.steps <= last)
    values = draws.values[:SHOWN_CHAINS, chosen, column].astype(np.float64)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Frame(meta)
    low = np.quantile(finite, _OUTLYING, method="lower")
    high = np.quantile(finite, 1 - _OUTLYING, method="higher")
    # Only an extreme that would squeeze the bulk is left off.
    least, most, reach = finite.min(), finite.max(), (high - low) / 2 or np.inf
    low, high = least if low - least <= reach else low, most if most - high <= reach else high
    bins = int(np.clip(np.sqrt(values.shape[1]), 5, _BINS))
    if draws.values.dtype.kind != "f" and high - low < _BINS:
        edges = np.arange(low - 0.5, high + 1)
    else:
        room = 0 if high - low > abs(low) * 1e-12 else abs(low) / 10 or 1
        edges = np.linspace(low - room, high + room, bins + 1)
    counts = np.stack([np.histogram(chain, edges)[0] for chain in values], axis=1)
    heights = counts / (values.shape[1] * np.diff(edges))[:, None]
    columns = {"left": edges[:-1], "right": edges[1:], "density": heights}
    return Frame({**meta, "outside": values.size - counts.sum()}, dict(columns))


def convergence(query: Query) -> Frame:
    chains, name = query.log.chains, query.text("name")
    draws = chains.parameter(name)
    meta = {"chains": draws.chains, "warmup": _warmup_spans(draws)}
    return Frame(meta, vars(chains.diagnostics(name)))


def _element(query: Query) -> tuple[Draws, int, dict[str, Any]]:
    """The draws, and the column of `element`; without one, that with the worst R-hat if it is stored."""
    chains, key = query.log.chains, DrawKey(query.text("name"), query.flag("stat"))
    draws = chains.draws(key)
    stored = draws.elements.tolist()
    position = query.integer("element", -1, -1)
    if position < 0:
        latest = [] if key.is_stat else chains.convergence(key.name)[-1:]
        # A single chain has no R-hat, and is judged by its ESS.
        suspects = [at for entry in latest for at in entry.worst[draws.chains == 1 :] if at in stored]
        position = next(iter(suspects), stored[0])
    if position not in stored:
        raise RequestError(f"No draws of element {position} of {key.name!r} are stored.")
    meta = {
        "element": element_name(key.name, draws.shape, position),
        "chains": draws.chains,
        "shown": min(draws.chains, SHOWN_CHAINS),
    }
    return draws, stored.index(position), meta


def _warmup_spans(draws: Draws) -> list[tuple[int, int]]:
    changes = np.flatnonzero(np.diff(draws.warmup, prepend=False, append=False))
    firsts, lasts = draws.steps[changes[::2]], draws.steps[changes[1::2] - 1]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))

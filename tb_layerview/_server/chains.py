"""Draws and their diagnostics for the Chains view."""

from __future__ import annotations

from dataclasses import replace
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
    """What seldom changes as the chains grow. None for a run without draws."""
    parameters = [
        {
            "name": name,
            "shape": stored[0].shape,
            "size": stored[0].size,
            "chains": stored[0].chains,
            "elements": np.unique(np.concatenate([draws.elements for draws in stored])),
        }
        for name in chains.names
        for stored in [chains.stored(DrawKey(name))]
    ]
    return {"parameters": parameters, "stats": chains.stat_names} if chains.last_step else None


def summary(query: Query) -> Frame:
    """The latest figures, over all chains."""
    chains = query.log.chains
    if not chains.keys:
        return Frame()
    longest = max(map(chains.draws, chains.keys), key=len)
    latest = [entry for name in chains.names for entry in chains.convergence(name)[-1:]]
    meta = {
        "chains": longest.chains,
        "draws": np.count_nonzero(~longest.warmup),
        "warmup": np.count_nonzero(longest.warmup),
        "every": int(np.diff(longest.steps[-2:]).max(initial=1)),
        "bfmi": next(reversed(chains.bfmi), None),
        "latest": latest,
        "lengths": [np.count_nonzero(~chains.parameter(entry.name).warmup) for entry in latest],
    }
    if "diverging" in chains.stat_names:
        meta["divergences"] = np.count_nonzero(chains.stat("diverging").sampled().values)
    return Frame(meta)


def trace(query: Query) -> Frame:
    """One element in buckets that keep their extremes. Columns of values are [bucket, chain]."""
    draws, meta = _element(query)
    buckets = query.integer("buckets", _BUCKETS, 1, _BUCKETS)
    parts = [
        curves.reduce(draws.steps, values.astype(np.float64), query.window, buckets)
        for values in draws.values[:, :, 0]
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
    draws, meta = _element(query)
    first, last = query.window
    chosen = ~draws.warmup & (draws.steps >= first) & (draws.steps <= last)
    values = draws.values[:, chosen, 0].astype(np.float64)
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


def _element(query: Query) -> tuple[Draws, dict[str, Any]]:
    """The draws of `element`, or else of the worst that is stored, in the chains around `chain`."""
    chains, key = query.log.chains, DrawKey(query.text("name"), query.flag("stat"))
    whole = chains.draws(key)
    positions = [query.integer("element", -1, -1)]
    if positions[0] < 0:
        latest = [] if key.is_stat else chains.convergence(key.name)[-1:]
        # A single chain has no R-hat, and is judged by its ESS.
        positions = [*(at for entry in latest for at in entry.worst[whole.chains == 1 :]), whole.elements[0]]
    draws = next((found for at in positions if (found := chains.element(key, at)) is not None), None)
    if draws is None:
        raise RequestError(f"No draws of element {positions[0]} of {key.name!r} are stored.")
    first = min(query.integer("chain", 0, 0), draws.chains - 1) // SHOWN_CHAINS * SHOWN_CHAINS
    draws = replace(draws, values=draws.values[first : first + SHOWN_CHAINS])
    meta = {
        "element": element_name(key.name, draws.shape, int(draws.elements[0])),
        "chains": whole.chains,
        "first_chain": first,
        "shown": draws.chains,
    }
    return draws, meta


def _warmup_spans(draws: Draws) -> list[tuple[int, int]]:
    changes = np.flatnonzero(np.diff(draws.warmup, prepend=False, append=False))
    firsts, lasts = draws.steps[changes[::2]], draws.steps[changes[1::2] - 1]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))

"""What the model's JSON adds to the stock Keras callback's tags: order, types, and names used twice."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tb_layerview._core import limits, paths
from tb_layerview._core.tree import Node


class Outline(NamedTuple):
    nodes: tuple[Node, ...]
    shared: frozenset[str]
    """Paths of layers that stand for several in the model."""


def outline(model_json: bytes | None, weights: Collection[str]) -> Outline:
    """The layers above the given paths of weights, in model order."""
    try:
        layers = list(_layers(json.loads(model_json or b"null"), limits.MAX_PATH_DEPTH))
    except (ValueError, RecursionError):
        layers = []
    by_name: dict[str, list[str]] = {}
    for path in sorted({above for weight in weights for above in paths.lineage(paths.parent(weight))}):
        by_name.setdefault(path.rpartition("/")[2], []).append(path)
    uses = Counter(name for name, _ in layers)
    nodes = {path: Node(path, type=kind) for name, kind in layers for path in by_name.get(name, ())}
    shared = [path for name, found in by_name.items() if uses[name] > len(found) for path in found]
    return Outline(tuple(nodes.values()), frozenset(shared))


def _layers(layer: Any, depth: int) -> Iterator[tuple[str, str]]:
    config = layer.get("config") if isinstance(layer, dict) else None
    if isinstance(config, dict) and depth:
        yield str(config.get("name")), str(layer.get("class_name"))
        for child in config["layers"] if isinstance(config.get("layers"), list) else ():
            yield from _layers(child, depth - 1)

"""The layers of a stock log: their order, and what a Keras model's JSON adds to its tags."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from tb_layerview._core import limits, paths
from tb_layerview._core.tree import Node

_WEIGHT = re.compile(r"weight|bias|kernel|gamma|beta|scale|^(moving|running)_|^[wb]$", re.IGNORECASE)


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


def arrange(written: Iterable[str]) -> list[str]:
    """The paths and all above them, parents first, in the order of writing, which is usually the model's.

    Numbered siblings, and the weights of one layer, share out their places in natural order.
    """
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in written:
        for above in paths.lineage(path):
            children[paths.parent(above)][above] = None

    def below(parent: str) -> Iterator[str]:
        names = {path: path.rpartition("/")[2] for path in children.get(parent, ())}
        leaves = {path for path in names if path not in children}
        is_layer = bool(parent) and any(_WEIGHT.search(names[path]) for path in leaves)
        family = {p: "" if is_layer and p in leaves else re.sub("[0-9]+", "0", names[p]) for p in names}
        queues: dict[str, list[str]] = defaultdict(list)
        for path in sorted(names, key=paths.natural_key, reverse=True):
            queues[family[path]].append(path)
        for place in names:
            yield (path := queues[family[place]].pop())
            yield from below(path)

    return list(below(""))

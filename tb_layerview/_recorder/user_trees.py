"""Records the trees that users log. One of JAX's is read as a model."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tb_layerview._core import paths
from tb_layerview._core.kinds import TABLE
from tb_layerview._core.tree import Node
from tb_layerview._measuring import flax_paths
from tb_layerview._session.session import Session


def is_of_jax(tensors: Mapping[str, Any]) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(x, (jax.Array, jax.core.Tracer)) for x in tensors.values())


def add(
    session: Session, tensors: Mapping[str, Any], kind: str, step: int, split: str, *, of_jax: bool
) -> None:
    if sys.modules.get("bitsandbytes"):
        from tb_layerview._measuring import torch_quantized

        tensors = torch_quantized.joined(tensors)
    names = names_for(session, tensors)
    renamed = {names.paths[path]: tensor for path, tensor in tensors.items()}
    if (of_jax or names.changed) and TABLE[kind].in_tree:
        nodes = [
            _node(path, renamed[path], kind, names.states) for path in flax_paths.in_order(list(renamed))
        ]
        session.writer.declarations.mention(nodes)
    session.tensors.add(renamed, kind, step, split)


def names_for(session: Session, own: Iterable[str]) -> flax_paths.Renamed:
    """A run that was begun with Flax's own paths keeps them when it is resumed."""
    names = flax_paths.renamed(own)
    begun_so = names.changed and flax_paths.renamed(session.start.origins).changed
    return flax_paths.unchanged(names.paths) if begun_so else names


def _node(path: str, tensor: Any, kind: str, states: set[str]) -> Node:
    """Of a parameter only its layer is declared: nothing here tells whether it is trained."""
    if path in states:
        shape = tuple(tensor.shape)
        return Node(path, "weight", str(tensor.dtype), math.prod(shape), False, shape, variety="state")
    return Node(paths.parent(path) if TABLE[kind].of_weights else path)

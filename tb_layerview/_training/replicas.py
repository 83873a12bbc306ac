"""Compares the weights that every worker of a job should hold alike."""

from __future__ import annotations

import zlib
from typing import Any

from tb_layerview._core.marks import Note
from tb_layerview._core.observations import Replicas
from tb_layerview._measuring import samples
from tb_layerview._session.worker_group import WorkerGroup
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_report import Read

_ELEMENTS = 256
_PARTS = (
    "The workers began with different weights, as the stages of a pipeline do. The weights, gradients and "
    "norms that are recorded are the first worker's alone."
)


class ReplicaCheck:
    """Weights that differ from the start are taken to be each worker's own part of the model."""

    def __init__(self, group: WorkerGroup, tree: ModelTree, read: Read) -> None:
        self._group, self._first, self._told = group, _checksums(tree, read), False

    def compare(self, step: int, tree: ModelTree, read: Read) -> list[Replicas | Note]:
        """Every worker calls this on the same steps, and the first one gets the result."""
        if not self._group.is_complete or all(read(weight) is None for weight in tree.weights.values()):
            return []
        now = _checksums(tree, read)
        own = {path: [first, now[path]] for path, first in self._first.items() if path in now}
        layout = zlib.crc32(repr([(path, tree.nodes[path].shape) for path in tree.trainable()]).encode())
        message: dict[str, Any] = {**own, "": [layout, None]}
        common = self._group.merge(f"replicas.{zlib.crc32(tree.root.encode())}", message, _common)
        if common is None:
            return []
        shared = [path for path in own if path in common]
        differing = [path for path in shared if common[path][1] is None]
        found: list[Replicas | Note] = []
        if shared:
            found.append(Replicas(step, len(shared), len(differing), *differing[:1]))
        if len(common) < len(message) and not self._told:
            self._told = True
            found.append(Note(_PARTS, tree.root or None))
        return found


def _common(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """What began alike on all workers. Its present checksum becomes None if theirs differ."""
    return {
        path: [first, now if all(each[path][1] == now for each in messages) else None]
        for path, (first, now) in messages[0].items()
        if all(each.get(path, [None])[0] == first for each in messages)
    }


def _checksums(tree: ModelTree, read: Read) -> dict[str, int]:
    """Of a sample of each. A constant, such as a bias of zeros, may be alike without being a replica."""
    paths = tree.trainable()
    arrays = samples.on_host([samples.take(read(tree.weights[path]), _ELEMENTS) for path in paths])
    pairs = zip(paths, arrays, strict=True)
    return {
        path: zlib.crc32(x.tobytes()) for path, x in pairs if x is not None and x.size and x.min() < x.max()
    }

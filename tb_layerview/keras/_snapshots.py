"""Records the tensors of a Keras model and of its tapped steps."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tb_layerview._core import paths
from tb_layerview._core.tree import Node
from tb_layerview._measuring.dispatch import adapter_for, adapter_of
from tb_layerview._recorder import capture, traced_calls
from tb_layerview._session.session import Session
from tb_layerview.keras import _aux_outputs
from tb_layerview.keras._backends.base import Backend
from tb_layerview.keras._stepper import Step
from tb_layerview.keras._walk import Anatomy, unit_axis


class Snapshots:
    """`state` is the JAX backend's, or None where the variables hold their values."""

    def __init__(
        self, model: Any, anatomy: Anatomy, backend: Backend, session: Session, kinds: frozenset[str]
    ) -> None:
        self._anatomy, self._backend, self._session, self._kinds = anatomy, backend, session, kinds
        self.read = backend.reader(model)
        self._nodes = {node.path: node for node in anatomy.nodes}
        self._trainable = [path for path in anatomy.weights if self._nodes[path].trainable]
        self.weights_step: int | None = None
        session.tensors.describe(anatomy.nodes)

    def weights(self, state: Any, number: int) -> None:
        """At most once for a step."""
        if "weights" in self._kinds and number != self.weights_step:
            self.weights_step = number
            values = {path: self.read(state, variable) for path, variable in self._anatomy.weights.items()}
            numeric = {path: x for path, x in values.items() if (a := adapter_for(x)) and a.is_real(x)}
            self._session.tensors.add(numeric, "weights", number)

    def keep_weights(self, state: Any) -> dict[str, Any]:
        paths = self._trainable if "updates" in self._kinds else []
        return {path: self._backend.keep(self.read(state, self._anatomy.weights[path])) for path in paths}

    def updates(self, before: dict[str, Any], state: Any, number: int) -> None:
        """Empties `before`, so that each copy is freed as soon as it has served."""
        with self._session.tensors.measuring("updates", number) as updates:
            for path in list(before):
                with updates.reading(path):
                    after = self.read(state, self._anatomy.weights[path])
                    updates.add(path, _difference(after, before.pop(path)))

    def gradients(self, step: Step, number: int) -> None:
        if "gradients" not in self._kinds:
            return
        session = self._session
        found = {gradient.path: tensor for gradient, tensor in step.aux.of(_aux_outputs.Gradient)}
        with session.tensors.measuring("gradients", number) as gradients:
            for path, tensor in found.items():
                with gradients.reading(path):
                    gradients.add(path, tensor, math.prod(self._anatomy.weights[path].shape))
        if any(lost.kind == "gradients" for lost, _ in step.aux.of(_aux_outputs.Unreachable)):
            session.notes.missing(["gradients"], "the step calls its optimizer inside control flow.")
        elif self._trainable and not any(step.aux.of(_aux_outputs.Squares)):
            session.notes.missing(
                ["gradients"], "the step hands none to a Keras optimizer that the model holds."
            )
        else:
            for path in self._trainable:
                if path not in found:
                    session.notes.missing(
                        ["gradients"], "the optimizer gets none for this weight.", path, warn=False
                    )

    def activations(self, step: Step, number: int, split: str) -> None:
        session = self._session
        outputs: dict[tuple[str, int], dict[int, list[Any]]] = defaultdict(dict)
        for meaning, tensor in step.aux.of(_aux_outputs.Activation):
            call = outputs[meaning.path, meaning.output].setdefault(meaning.call, [None, None])
            call[meaning.is_mask] = tensor
        for path, arrays in step.relayed.items():
            outputs[path, 0].update((-1 - i, [array, None]) for i, array in enumerate(arrays))
        with session.tensors.measuring("activations", number, split) as activations:
            for (path, position), calls in outputs.items():
                with activations.reading(path):
                    tensors, masks = zip(*calls.values(), strict=True)
                    own, shape = self._describe_output(path, position, tuple(tensors[0].shape))
                    axis = unit_axis(self._anatomy.layers[path], len(shape))
                    activations.add_outputs(own, tensors, self._nodes[own].activation, axis, masks)
        for lost, _ in step.aux.of(_aux_outputs.Unreachable):
            if lost.kind == "activations" and (lost.path, 0) not in outputs:
                reason = (
                    "it runs inside control flow or a tf.function of its own, and did not run in this batch "
                    "or could not send its output from there (under XLA, nothing can)."
                )
                session.notes.missing(["activations"], reason, lost.path, warn=False)

    def logged(self, step: Step, number: int) -> None:
        """What `log_scalars` and `log_tensors` were given inside a step compiled by XLA."""
        entries: dict[tuple[int, str, str], dict[str | None, Any]] = defaultdict(dict)
        for meaning, tensor in step.aux.of(_aux_outputs.Logged):
            entries[meaning.entry, meaning.kind, meaning.split][meaning.name] = tensor
        for (_, kind, split), named in entries.items():
            at = named.get(None, number)
            values = {name: tensor for name, tensor in named.items() if name is not None}
            traced_calls.record(self._session, capture.Captured(kind, split, at, values))

    def _describe_output(
        self, path: str, position: int, shape: tuple[int, ...]
    ) -> tuple[str, tuple[int, ...]]:
        """A layer's first output is under its path, and the others below it."""
        own = paths.join(path, f"output_{position}") if position else path
        node = self._nodes.get(own) or Node(own, "output")
        if node.shape is None:
            self._nodes[own] = replace(node, shape=(None, *map(int, shape[1:]))[: len(shape)])
            self._session.tensors.describe([self._nodes[own]])
        return own, shape


def _difference(after: Any, before: Any) -> Any:
    """It is taken where the tensors live."""
    with np.errstate(all="ignore"):
        return adapter_of(after).native(after) - adapter_of(before).native(before)

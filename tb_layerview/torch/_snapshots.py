"""Writes one model's tree, and the histograms of its snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tb_layerview._core.paths import PathFilter
from tb_layerview._core.tree import Node
from tb_layerview._measuring.dispatch import is_spread
from tb_layerview._session.session import Session
from tb_layerview.torch._activations import Activations
from tb_layerview.torch._walk import walk

_NO_PASS = (
    "no module was called in training mode with gradients on. If the model was compiled and run "
    "before watch, call torch.compiler.reset() after watch."
)


class Snapshots:
    def __init__(
        self,
        session: Session,
        model: Any,
        optimizer: Any,
        prefix: str,
        selection: PathFilter,
        kinds: frozenset[str],
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.prefix = prefix
        self.kinds = kinds
        self.enabled = session.schedule.frequency.unit != "never"
        self.trained: dict[str, Any] = {}
        """The parameters that the optimizer holds."""
        self._session = session
        self._selection = selection
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._before: dict[str, Any] = {}
        self._weights_step: int | None = None
        self._groups = 0
        self.anatomy = walk(model, prefix, selection)
        self._describe()

    def first(self) -> None:
        if not self.optimizer:
            kinds = [kind for kind in ("gradients", "updates") if kind in self.kinds]
            self._session.notes.missing(
                kinds, "watch was given no optimizer.", self.prefix or None, warn=False
            )
        elif self.anatomy.built and not self.trained:
            kinds = [kind for kind in ("gradients", "updates") if kind in self.kinds]
            reason = "the optimizer holds none of the model's parameters."
            self._session.notes.missing(kinds, reason, self.prefix or None)
        if self.enabled and self.anatomy.built:
            self.weights(self._session.step)

    def last(self, step: int) -> None:
        if self.enabled:
            self.look_again(step)
            self.weights(step)

    def look_again(self, step: int) -> None:
        """Layers get built, frozen, replaced and moved. The weights are those after `step`."""
        with self._session.schedule.timed():
            was_built = self.anatomy.built
            self.anatomy = walk(self.model, self.prefix, self._selection)
            self._describe()
        if self.enabled and not was_built and self._weights_step is None:
            self.weights(step)

    def gradients(self) -> dict[str, Any]:
        if len(self.optimizer.param_groups) != self._groups:
            self._describe()
        return {path: gradient for path, p in self.trained.items() if (gradient := p.grad) is not None}

    def weights(self, step: int) -> None:
        if "weights" in self.kinds and step != self._weights_step:
            self._weights_step = step
            self._session.tensors.add(self.anatomy.weights, "weights", step)

    def activations(self, step: int, activations: Activations) -> None:
        with self._session.schedule.timed():
            histograms = activations.histograms(self._session.guard)
            if histograms:
                self._shapes = {**self._shapes, **activations.shapes}
                self._describe()
                self._session.tensors.add_histograms(histograms, "activations", step)
            elif self.optimizer and self.anatomy.layers and not self._shapes:
                self._session.notes.missing(["activations"], _NO_PASS, self.prefix or None, warn=False)

    def before_update(self, step: int, gradients: Mapping[str, Any], scale: float) -> None:
        session, weights = self._session, self.anatomy.weights
        admitted = [path for path in gradients if path in weights and not weights[path].is_complex()]
        with session.schedule.timed(), torch.no_grad():
            if "gradients" in self.kinds:
                with session.tensors.measuring("gradients", step) as measurements:
                    for path in admitted:
                        with measurements.reading(path):
                            measurements.add(path, gradients[path] if scale == 1 else gradients[path] / scale)
            if "updates" in self.kinds:
                with session.guard("Cannot keep a copy of the weights, which updates need"):
                    self._before = {path: weights[path].detach().clone() for path in admitted}

    def after_update(self, step: int) -> None:
        before, self._before = self._before, {}
        with self._session.tensors.measuring("updates", step) as updates, torch.no_grad():
            for path in list(before):
                with updates.reading(path):
                    old, new = before.pop(path), self.anatomy.weights[path]
                    old = old.float() if old.element_size() < 4 else old
                    updates.add(path, new - old if is_spread(old) else torch.sub(new, old, out=old))
        self.weights(step)

    def _describe(self) -> None:
        groups = self.optimizer.param_groups if self.optimizer else []
        held = {id(parameter) for group in groups for parameter in group["params"]}
        self._groups = len(groups)
        self.trained = {path: p for path, p in self.anatomy.parameters.items() if id(p) in held}
        nodes = dict(self.anatomy.nodes)
        for path, shape in self._shapes.items():
            nodes[path] = replace(nodes.get(path) or Node(path, "output"), shape=shape)
        self._session.tensors.describe(nodes.values())

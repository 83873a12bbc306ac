"""A run as the rules see it: trainable layers only, up to the first non-finite value."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks, paths, scalar_roles, series
from tb_layerview._core.kinds import ACTIVATIONS, TABLE
from tb_layerview._core.series import ScalarKey, Series, SeriesKey
from tb_layerview._core.table import Table
from tb_layerview._core.tree import Node
from tb_layerview._runs.log import RunLog

Floats = NDArray[np.float64]

_LOSS_FELL_BY = 0.2


@dataclass(frozen=True, eq=False)
class Pooled:
    """One kind for each of `Evidence.layers` (rows) over steps; NaN where a layer has none."""

    steps: NDArray[np.int64]
    norm: Floats
    rms: Floats
    touched_rms: Floats
    """Of the non-zero elements, so that a large embedding's few rows are not averaged away."""


class Evidence:
    def __init__(self, log: RunLog, broken_at: int | None) -> None:
        """From `broken_at` on the numbers only echo a NaN, so they are left out."""
        self.log = log
        self.broken_at = broken_at
        self.skipped = skipped_steps(log)
        self._pooled: dict[str, Pooled] = {}

    @cached_property
    def weights_of(self) -> dict[str, list[Node]]:
        """For each layer in model order, its own weights that may be meant to learn."""
        found = defaultdict(list)
        for node in self.log.nodes:
            learns = node.trainable is not False and node.variety not in ("state", "quantized")
            if node.role == "weight" and learns and node.same_as is None and node.params != 0:
                found[paths.parent(node.path)].append(node)
        if len(found) > 1:
            found.pop("", None)  # Loose weights beside real layers, such as a temperature, are no layer.
        return dict(found)

    @cached_property
    def layers(self) -> list[str]:
        return list(self.weights_of)

    def largest_weight(self, layer: str) -> Node:
        return max(self.weights_of[layer], key=lambda node: node.params or 0)

    def rows(self, path: str, kind: str) -> Table:
        rows = self.log.rows(SeriesKey(path, kind, "train"))
        kept = np.ones(len(rows), bool) if self.broken_at is None else rows.steps < self.broken_at
        if TABLE[kind].needs_optimizer:
            kept &= ~np.isin(rows.steps, self.skipped) & ~(rows["nonfinite"] > 0)
        return rows if kept.all() else rows.select(kept)

    @cached_property
    def outputs(self) -> list[tuple[Node, Table]]:
        """The activations of training batches, in model order."""
        keys = [key for key in self.log.series_keys if (key.kind, key.split) == (ACTIVATIONS, "train")]
        found = [(self.log.node_at[key.path], self.rows(key.path, ACTIVATIONS)) for key in keys]
        return [(node, rows) for node, rows in found if len(rows)]

    def pooled(self, kind: str) -> Pooled:
        if kind not in self._pooled:
            tables = [[self.rows(node.path, kind) for node in nodes] for nodes in self.weights_of.values()]
            steps = np.unique(np.concatenate([np.empty(0, np.int64), *(t.steps for r in tables for t in r)]))
            squares, sizes, touched = np.zeros((3, len(tables), len(steps)))
            for layer, own in enumerate(tables):
                for rows in own:
                    at = steps.searchsorted(rows.steps)
                    squares[layer, at] += rows["l2"] ** 2
                    sizes[layer, at] += rows["size"]
                    touched[layer, at] += rows["size"] - np.nan_to_num(rows["zeros"])
            norm = np.where(sizes > 0, np.sqrt(squares), np.nan)
            self._pooled[kind] = Pooled(
                steps, norm, norm / np.sqrt(sizes), norm / np.sqrt(np.maximum(touched, 1))
            )
        return self._pooled[kind]

    def scalar(self, name: str | None, split: str = "train", view: str = "batch") -> Series:
        """The finite points; empty for an unknown name."""
        points = self.log.scalars(ScalarKey(name or "", split, view))
        kept = np.isfinite(points.values)
        if self.broken_at is not None:
            kept &= points.steps < self.broken_at
        return series.select(points, kept)

    @cached_property
    def loss_name(self) -> str | None:
        """None where there is no loss, or several that may pull against each other."""
        trained = {key.name: self.log.roles[key.name] for key in self.log.scalar_keys if key.split == "train"}
        names = scalar_roles.main_losses(trained)
        return names[0] if len(names) == 1 else None

    @cached_property
    def loss_fell(self) -> bool:
        """Whether training is clearly getting somewhere."""
        for view in ("batch", "epoch"):
            if len(values := self.scalar(self.loss_name, view=view).values) >= 2:
                n = max(len(values) // 10, 1)
                first, last = np.median(values[:n]), np.median(values[-n:])
                return bool(last < first - _LOSS_FELL_BY * abs(first))
        return False

    @cached_property
    def norm_names(self) -> dict[str, str]:
        """The gradient norm of the whole run (""), and of each model that has one."""
        found: dict[str, str] = {}
        for name, role in self.log.roles.items():
            # Unless the writer said that it is a model's, it may be one layer's, and so may an element.
            whole = (not role.model or name in self.log.stored_roles) and not scalar_roles.is_element(name)
            if role.role == scalar_roles.NORM and whole:
                found.setdefault(role.model, name)
        return found

    @cached_property
    def _rates(self) -> dict[str, list[Floats]]:
        found = defaultdict(list)
        for name, role in self.log.roles.items():
            if role.role == scalar_roles.RATE and len(values := self.scalar(name).values):
                found[role.model].append(values)
        return dict(found)

    def _rated_model(self, layer: str) -> str:
        return next((above for above in paths.lineage(layer) if above in self._rates), "")

    def learning_rates(self, layer: str) -> list[Floats]:
        """Those of the layer's model, or else of the run. Of several, any may be the one that moves it."""
        return self._rates.get(self._rated_model(layer), [])

    @cached_property
    def _warming_models(self) -> set[str]:
        return {model for model, rates in self._rates.items() if any(map(_only_rises, rates))}

    def warming_up(self, layer: str) -> bool:
        """Whether the layer's learning rate has so far done nothing but rise."""
        return self._rated_model(layer) in self._warming_models


def _only_rises(rates: Floats) -> bool:
    return len(rates) > 2 and bool(rates[-1] >= rates.max() and rates[-1] > rates[-len(rates) // 4 - 1])


def skipped_steps(log: RunLog) -> NDArray[np.int64]:
    return np.unique(np.array([mark.step for mark in log.marks_of(marks.Skipped)], np.int64))


def uses_float16(log: RunLog) -> bool:
    precision = str(log.config.get("precision", "")).replace("bfloat16", "")
    declared = "float16" in precision or "fp16" in precision
    return declared or bool(log.marks_of(marks.Skipped)) or any(node.type == "float16" for node in log.nodes)


def named(path: str | None) -> str:
    """A layer as a message calls it."""
    return path or "the model"

"""Taps on a model's layers, metrics, losses and optimizers. They exist only while a step runs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
from keras import ops

from tb_layerview._measuring.units import FUNCTIONS
from tb_layerview.keras import _internals
from tb_layerview.keras._shared_taps import in_this_thread

_Tap = Callable[..., Any]


class Update(NamedTuple):
    metric: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Applied(NamedTuple):
    """One call of an optimizer. The gradients are still multiplied by `scale`, if there is one."""

    gradients: list[Any]
    variables: list[Any]
    scale: Any
    skips: bool
    """Whether gradients that are not finite are left unapplied."""
    rates: list[tuple[str, Any]]


class Taps:
    """What passes the taps is only collected, so that the step itself stays as it was."""

    def __init__(
        self,
        model: Any,
        layers: Mapping[str, Any],
        is_real_call: Callable[[], bool],
        *,
        training: bool,
        eager: bool,
    ) -> None:
        """In an `eager` step, repeating a metric's update is slow enough to be worth avoiding."""
        self.outputs: list[tuple[str, Any]] = []
        self.updates: list[Update] = []
        self.results: list[tuple[Any, Any]] = []
        self.increments: list[tuple[int, Any]] = []
        """What was added to the total or the count of a plain mean, with that variable's id."""
        self.applied: list[Applied] = []
        self.losses: list[tuple[str, Any, Any]] = []
        """The attribute's name, the loss, and the prediction that it was of."""
        self.loss_calls: list[tuple[Any, Any, Any, bool]] = []
        """Each loss, with its targets, its prediction, and whether it has sample weights."""
        self.inputs: list[tuple[str, Any]] = []
        self.functions: list[tuple[str, Any, Any]] = []
        """Each call of an activation function, with what went in and what came out."""
        self.on_output: Callable[[str, Any], None] | None = None
        self.keeps_outputs = False
        self.optimizers = _held(model, keras.optimizers.Optimizer) if training else {}

        self._model, self._eager, self._is_real_call = model, eager, is_real_call
        self._applying: list[bool] = []
        self._metrics: set[int] = set()
        self._stack = contextlib.ExitStack()
        self._taps: list[tuple[Any, dict[str, _Tap]]] = []
        for path, layer in layers.items():
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            self._add(layer, {name: self._layer_tap(path, getattr(layer, name))})
        for name, optimizer in self.optimizers.items():
            self._add(optimizer, self._optimizer_taps(name, optimizer))
        for part in _internals.compiled_parts(model):
            if not part.built:
                self._add(part, {"build": self._build_tap(part.build)})
        self._tap_metrics()
        losses = _held(model, keras.losses.Loss)
        self._losses = {id(loss): name for name, loss in losses.items() if _internals.has_own_step(model)}

    @contextlib.contextmanager
    def installed(self, *, inspects: bool) -> Iterator[None]:
        """With `inspects`, the calls of losses and activation functions are collected too."""
        self._tap_metrics_if_unbuilt()
        with self._stack:
            self._stack.enter_context(_internals.overriding_each(self._taps))
            if self._losses or inspects:
                # Python looks `__call__` up on the class, and `call` comes before the reduction.
                tap_of = functools.partial(self._loss_tap, inspects)
                self._stack.enter_context(in_this_thread(keras.losses.Loss, "__call__", tap_of))
            for module in _internals.operation_modules() if inspects else ():
                for name in (name for name in FUNCTIONS if hasattr(module, name)):
                    tap_of = functools.partial(self._function_tap, name)
                    self._stack.enter_context(in_this_thread(module, name, tap_of))
            yield

    def clear(self) -> None:
        self.on_output = None
        for collected in (
            self.outputs,
            self.updates,
            self.results,
            self.increments,
            self.applied,
            self.losses,
            self.loss_calls,
            self.inputs,
            self.functions,
            self._applying,
        ):
            collected.clear()

    def _add(self, target: Any, taps: dict[str, _Tap]) -> None:
        for tap in taps.values():
            vars(tap)["autograph_info__"] = None  # AutoGraph leaves such a function as it is.
        self._taps.append((target, taps))

    def _layer_tap(self, path: str, call: _Tap) -> _Tap:
        @functools.wraps(call)
        def tap(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            if self._is_real_call():
                if self.keeps_outputs:
                    self.outputs.append((path, outputs))
                    self.inputs.append((path, args[0] if args else None))
                if self.on_output is not None:
                    self.on_output(path, outputs)
            return outputs

        return tap

    def _function_tap(self, name: str, function: _Tap) -> _Tap:
        def tap(x: Any, *args: Any, **kwargs: Any) -> Any:
            self.functions.append((name, x, result := function(x, *args, **kwargs)))
            return result

        return tap

    def _tap_metrics_if_unbuilt(self) -> None:
        # Another function's trace may have built the compiled metrics since.
        if any("build" in taps for _, taps in self._taps):
            self._tap_metrics()
            self._taps = [(t, taps) for t, taps in self._taps if "build" not in taps or not t.built]

    def _tap_metrics(self) -> None:
        for metric in _internals.leaf_metrics(self._model):
            if id(metric) not in self._metrics:
                self._metrics.add(id(metric))
                self._add(metric, self._metric_taps(metric))
                for variable in metric.variables if self._eager and _is_plain_mean(metric) else ():
                    self._add(variable, {"assign_add": self._increment_tap(variable)})

    def _increment_tap(self, variable: Any) -> _Tap:
        assign_add, number = variable.assign_add, id(variable)

        def tap(value: Any) -> Any:
            self.increments.append((number, value))
            return assign_add(value)

        return tap

    def _metric_taps(self, metric: Any) -> dict[str, _Tap]:
        update_state, result = metric.update_state, metric.result

        def update_tap(*args: Any, **kwargs: Any) -> Any:
            self.updates.append(Update(metric, args, kwargs))
            return update_state(*args, **kwargs)

        def result_tap() -> Any:
            value = result()
            self.results.append((metric, value))
            return value

        return {"update_state": update_tap, "result": result_tap}

    def _build_tap(self, build: _Tap) -> _Tap:
        def tap(*args: Any, **kwargs: Any) -> None:
            build(*args, **kwargs)
            known = len(self._taps)
            self._tap_metrics()
            self._stack.enter_context(_internals.overriding_each(self._taps[known:]))

        return tap

    def _optimizer_taps(self, name: str, optimizer: Any) -> dict[str, _Tap]:
        apply, stateless_apply = optimizer.apply, optimizer.stateless_apply
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        scaled = inner is not optimizer or bool(optimizer.loss_scale_factor)

        def collect(gradients: Any, variables: Any) -> None:
            parts = getattr(inner, "optimizers", None) or [inner]
            rates = [
                (name if p is inner else p.name, ops.cast(p.learning_rate, "float32") * 1) for p in parts
            ]
            scale = optimizer.scale_loss(ops.ones((), "float32")) if scaled else None
            variables = _internals.optimized_variables(optimizer) if variables is None else list(variables)
            self.applied.append(Applied(list(gradients), variables, scale, inner is not optimizer, rates))

        def apply_tap(grads: Any, trainable_variables: Any = None) -> Any:
            if not self._applying and (optimizer.built or trainable_variables is not None):
                trainable_variables = None if trainable_variables is None else list(trainable_variables)
                collect(grads, trainable_variables)
            return apply(grads, trainable_variables)

        def stateless_tap(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            # With loss scaling, `apply` is either not called or called inside a conditional.
            with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=False))):
                collect(grads, None)
            self._applying.append(True)
            try:
                return stateless_apply(optimizer_variables, grads, trainable_variables)
            finally:
                self._applying.pop()

        return {"apply": apply_tap, "stateless_apply": stateless_tap}

    def _loss_tap(self, inspects: bool, call: _Tap) -> _Tap:
        def tap(loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
            value = call(loss, y_true, y_pred, *args, **kwargs)
            if id(loss) in self._losses:
                self.losses.append((self._losses[id(loss)], value, y_pred))
            if inspects:
                weighted = any(each is not None for each in (*args, *kwargs.values()))
                self.loss_calls.append((loss, y_true, y_pred, weighted))
            return value

        return tap


def _is_plain_mean(metric: Any) -> bool:
    cls, updates = (
        type(metric),
        (keras.metrics.Mean.update_state, keras.metrics.MeanMetricWrapper.update_state),
    )
    return cls.update_state in updates and cls.result is keras.metrics.Mean.result


def _held(model: Any, cls: type) -> dict[str, Any]:
    """Objects of a class that the model holds, or that its own `train_step` names, by name."""
    places = dict(vars(model))
    step = getattr(model.train_step, "python_function", model.train_step)
    if cls is keras.optimizers.Optimizer and _internals.has_own_step(model):
        for layer in _internals.children(model):
            places[f"{layer.name}/optimizer"] = vars(layer).get("optimizer")
        with contextlib.suppress(TypeError, ValueError):
            named = inspect.getclosurevars(step)
            # The model's own attributes come first, and win over the step's names.
            places = {**places, **named.globals, **named.nonlocals, **places}
    found: dict[int, tuple[str, Any]] = {}
    compiled = _internals.compiled_parts(model)
    for name, value in places.items():
        members = [(name, value)]
        if isinstance(value, (Mapping, list, tuple)) and not name.startswith(("_self", "_modules")):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            members = [(f"{name}/{key}", member) for key, member in entries if isinstance(member, cls)]
        for label, member in members:
            if isinstance(member, cls) and not any(member is part for part in compiled):
                found.setdefault(id(member), (label, member))
    # An optimizer that wraps another is the one that receives the gradients.
    wrapped = [getattr(member, "inner_optimizer", None) for _, member in found.values()]
    return {label: member for label, member in found.values() if not any(member is w for w in wrapped)}

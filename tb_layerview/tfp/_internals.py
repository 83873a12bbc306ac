"""All that rests on TensorFlow Probability's private names. tests/tfp/ fails when they change."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _callers(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == f"tensorflow_probability.python.{module}":
            yield frame


def is_preliminary_call() -> bool:
    """Whether TFP is calling `trace_fn` before its loop, only to learn the shapes.

    The arguments do not tell, and a count of calls goes wrong once a tracer is used twice.
    """
    nearest = next(_callers("internal.loop_util"), None)
    return nearest is not None and nearest.f_code.co_name == "trace_scan"


def variable_names(count: int) -> list[str] | None:
    """The names of the variables that `tfp.math.minimize` hands to `trace_fn` as bare tensors.

    They are found by following the outputs of its compiled step back to what it captured.
    """
    steps = (frame.f_locals.get("optimizer_step_fn") for frame in _callers("math.minimize"))
    step: Any = next(filter(None, steps), None)
    try:
        graph = step._list_all_concrete_functions()[0].graph
        names = {id(variable.handle): variable.name for variable in graph.variables}
        captured = {inner.name: names[id(outer)] for outer, inner in graph.captures if id(outer) in names}
        found = [captured[_source(tensor).name] for tensor in graph.structured_outputs[2]]
    except (AttributeError, LookupError, TypeError):
        return None
    return [name.removesuffix(":0") for name in found] if len(found) == count else None


def _source(tensor: Any) -> Any:
    while tensor.op.type in ("Identity", "ReadVariableOp"):
        tensor = tensor.op.inputs[0]
    return tensor

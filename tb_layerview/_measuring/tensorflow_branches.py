"""Carries values out of a `tf.cond` branch in variables, which XLA allows."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

_kept: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""A function refers to its variables weakly."""


def carry(
    graph: Any, step: Any, values: Mapping[str, Any], not_taken: int
) -> Callable[[], tuple[Any, dict[str, Any]]] | None:
    """Called in a branch. The result, called in `graph` later, gives the step and the values there.

    The step is `not_taken` if the branch did not run. None where this cannot be done: in a loop or
    an inner function, or for a value that is made in the branch and has no fixed shape.
    """
    inner = tf.compat.v1.get_default_graph()
    while inner is not graph:
        if type(inner).__name__ != "CondBranchFuncGraph":
            return None
        inner = inner.outer_graph
    inside = {name: value for name, value in values.items() if getattr(value, "graph", None) is not graph}
    if not all(value.shape.is_fully_defined() for value in inside.values()):
        return None
    # Unlike tf.Variable, this class may be used in a function's later traces too.
    with tf.init_scope():
        at = ResourceVariable(not_taken, dtype=tf.int64, trainable=False)
        boxes = {
            name: ResourceVariable(tf.zeros(x.shape, x.dtype), trainable=False) for name, x in inside.items()
        }
    _kept.setdefault(graph, []).extend([at, *boxes.values()])
    at.assign(tf.reshape(tf.cast(step, tf.int64), ()) if tf.is_tensor(step) else step)
    for name, box in boxes.items():
        box.assign(inside[name])

    def arrive() -> tuple[Any, dict[str, Any]]:
        found = at.read_value()
        at.assign(not_taken)
        return found, {name: boxes[name].read_value() if name in boxes else x for name, x in values.items()}

    return arrive

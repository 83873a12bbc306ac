"""Gives each trace of a step random draws of its own.

A seeded operator such as `tf.random.normal` keeps its stream in the traced function, so a second trace
would draw the first one's numbers again.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed

_STRIDE, _MODULUS = 1_000_003, 2**31 - 1

_streams: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_replaced: weakref.WeakSet[Any] = weakref.WeakSet()
"""Keras's own functions whose stream one of ours has taken."""
_lock = threading.RLock()
_local = threading.local()
_tracing = 0
_get_seed = random_seed.get_seed


def apart(step: Callable[[Any], Any], model: Any, original: Any, *, snapshot: bool) -> Callable[[Any], Any]:
    """The function for plain steps draws what `original` would have, unless that stream is in use."""
    if not snapshot and original not in _replaced and not _has_run(original):
        _replaced.add(original)
        return step
    stream = next(_streams.setdefault(model, itertools.count(1)))

    def shifted(data: Any) -> Any:
        global _tracing
        if tf.executing_eagerly():
            return step(data)
        with _lock:
            _tracing, _local.stream, random_seed.get_seed = _tracing + 1, stream, _shifted_seed
        try:
            return step(data)
        finally:
            with _lock:
                _tracing, _local.stream = _tracing - 1, 0
                if not _tracing:
                    random_seed.get_seed = _get_seed

    return tf.autograph.experimental.do_not_convert(shifted)  # type: ignore[no-any-return]


def _shifted_seed(op_seed: Any) -> tuple[int | None, int | None]:
    first, second = _get_seed(op_seed)
    stream = getattr(_local, "stream", 0)
    if first is None or not stream or tf.executing_eagerly():
        return first, second
    return (first + stream * _STRIDE) % _MODULUS or 1, second


def _has_run(function: Any, depth: int = 3) -> bool:
    """Keras keeps its tf.function in a closure."""
    if hasattr(function, "experimental_get_tracing_count"):
        return bool(function.experimental_get_tracing_count())
    cells = getattr(function, "__closure__", None) or ()
    return depth > 0 and any(_has_run(cell.cell_contents, depth - 1) for cell in cells)

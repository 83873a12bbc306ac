"""Holds a compiled loop's draws inside TensorFlow, so that the loop seldom calls Python."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from tb_layerview._measuring.tensorflow_tracing import TRACER
from tb_layerview._recorder import active
from tb_layerview._samplers.sampler import sampler_of
from tb_layerview._session.session import Session

GATHER_SECONDS = 0.2
"""Fast draws are handled together, at a fraction of the cost of each alone."""

Write = Callable[[Session, Sequence[NDArray[Any]]], None]


def can_queue(tensors: Sequence[Any]) -> bool:
    plain = tf.compat.v1.executing_eagerly_outside_functions() and not tf.distribute.has_strategy()
    return plain and all(tensor.shape.is_fully_defined() for tensor in tensors)


@functools.cache
def _last_handover() -> Any:
    """The time. All queues share it, which also makes the loops of one function run in their order."""
    with tf.init_scope(), tf.device("CPU"):
        return tf.Variable(0.0, dtype=tf.float64, trainable=False, name="tb_layerview_last_handover")


class DrawQueue:
    """The queue outlives a run of the graph, so a loop that ends or raises loses nothing."""

    def __init__(self, like: Sequence[Any], write: Write) -> None:
        """`write` gets an array [draw, ...] for each of the tensors."""
        self._specs = _specs(like)
        self._write = write
        self._lock = threading.Lock()
        # A compiled function may live on, and should not keep a finished run alive.
        self._session: Callable[[], Session | None] = lambda: None
        with tf.init_scope(), tf.device("CPU"):
            self._queue = tf.queue.FIFOQueue(-1, [x.dtype for x in like], [x.shape for x in like])

    def fits(self, tensors: Sequence[Any]) -> bool:
        return _specs(tensors) == self._specs

    def begin(self) -> None:
        """Adds to the graph, ahead of the loop, the call that finds the active session."""
        last = _last_handover()
        with tf.control_dependencies([last.read_value()]):
            bound = TRACER.ask(self._bind, [])
        # TensorFlow orders operations by the variables that they write, so this comes before the loop.
        with tf.control_dependencies([bound]):
            last.assign_add(0.0)

    def put(self, tensors: Sequence[Any]) -> None:
        """Adds to the loop's body."""
        last = _last_handover()

        def hand_over() -> Any:
            with tf.control_dependencies([TRACER.ask(self._hand_over, [])]):
                last.assign(tf.timestamp())
            return True

        with tf.device("CPU"), tf.control_dependencies([self._queue.enqueue(list(tensors))]):
            # The clock may be set back.
            tf.cond(tf.abs(tf.timestamp() - last) >= GATHER_SECONDS, hand_over, lambda: False)

    def _bind(self) -> bool:
        before, session = self._session(), active.current()
        if before is not session or session is None:
            if before and not before.closed:
                sampler_of(before).unfollow(self._drain)
            else:
                self._take()
            self._session = weakref.ref(session) if session else lambda: None
        if session:
            sampler_of(session).follow(self._drain)
        return True

    def _hand_over(self) -> bool:
        self._bind()
        if session := self._session():
            sampler_of(session).append_deferred()
        return True

    def _drain(self) -> None:
        if session := self._session():
            with session.guard("Cannot record some draws"):
                if columns := self._take():
                    self._write(session, columns)

    def _take(self) -> list[NDArray[Any]]:
        # A recorder may be flushed while another function is being traced.
        with self._lock, tf.init_scope():
            count = int(self._queue.size())
            return [x.numpy() for x in tf.nest.flatten(self._queue.dequeue_many(count))] if count else []


def _specs(tensors: Sequence[Any]) -> list[Any]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]

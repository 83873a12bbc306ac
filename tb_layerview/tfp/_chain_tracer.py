"""A `trace_fn` for `tfp.mcmc.sample_chain`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tb_layerview._measuring.tensorflow_tracing import TRACER
from tb_layerview._recorder import active
from tb_layerview._samplers.sampler import sampler_of
from tb_layerview._session.session import Session
from tb_layerview.tfp import _arguments, _internals
from tb_layerview.tfp._draw_queue import GATHER_SECONDS, DrawQueue, Write, can_queue
from tb_layerview.tfp._layout import Layout, observe


def chain_tracer(
    names: Sequence[str] | None = None,
    every: int = 1,
    num_warmup: int = 0,
    trace_fn: Callable[[Any, Any], Any] | None = None,
) -> Callable[[Any, Any], Any]:
    """A `trace_fn` that logs draws and sampler statistics to the active recorder.

    The chains are the axes of the kernel's `target_log_prob`, which lead each part of the state.

    Args:
        names: One for each part of the state. By default its keys or fields, else "state_0", ...
        every: Logs draws `every`, `2 * every`, ...
        num_warmup: How many of the first draws are warm-up. TFP shows no burn-in to a `trace_fn`.
        trace_fn: The user's own, whose result is passed on. Without one the trace is `()`.
    """
    checked = _arguments.check_names(names)
    feed = _Feed(_arguments.check_count(every, "every", 1), _arguments.check_count(num_warmup, "num_warmup"))
    _arguments.check_function(trace_fn, "trace_fn")

    def log(state: Any, results: Any) -> None:
        layout, tensors = observe(state, results, checked)
        preliminary = _internals.is_preliminary_call()
        if TRACER.is_tracing():
            _arguments.refuse_xla("chain_tracer", "Use tb_layerview.tfp.sample_chain(jit_compile=True).")
            (feed.trace_start if preliminary else feed.trace_draw)(layout, tensors)
        elif not preliminary:
            feed.take(layout, *(tensor.numpy() for tensor in tensors))

    def trace(state: Any, results: Any) -> Any:
        tf.autograph.experimental.do_not_convert(log)(state, results)
        return trace_fn(state, results) if trace_fn else ()

    return trace


class _Feed:
    """Takes one tracer's draws, and counts them for each session that it meets."""

    def __init__(self, every: int, num_warmup: int) -> None:
        self._every, self._num_warmup = every, num_warmup
        self._counts: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
        self._queues: WeakKeyDictionary[Any, tuple[Layout, DrawQueue]] = WeakKeyDictionary()
        """By the graph that holds the loop."""
        self._batch: _Batch | None = None
        self._written_at = -GATHER_SECONDS

    def trace_start(self, layout: Layout, tensors: Sequence[Any]) -> None:
        if can_queue(tensors):
            queue = DrawQueue(tensors, functools.partial(self._write, layout))
            self._queues[tf.compat.v1.get_default_graph()] = layout, queue
            queue.begin()

    def trace_draw(self, layout: Layout, tensors: Sequence[Any]) -> None:
        graph = tf.compat.v1.get_default_graph()
        expected, queue = self._queues.get(getattr(graph, "outer_graph", graph), (None, None))
        if queue and layout == expected and queue.fits(tensors):
            queue.put(tensors)
        else:
            TRACER.call(functools.partial(self.take, layout), tensors)

    def take(self, layout: Layout, *arrays: NDArray[Any]) -> None:
        """One draw, where no queue can hold it."""
        session = active.current()
        if session is None:
            return
        sampler, form = sampler_of(session), (layout, [array.shape for array in arrays])
        if self._batch is None or self._batch.form != form or sampler.deferred != self._batch.write:
            sampler.append_deferred()
            self._batch = _Batch(session, form, functools.partial(self._write, layout))
            sampler.deferred = self._batch.write
        self._batch.rows.append(arrays)
        if time.monotonic() - self._written_at >= GATHER_SECONDS:
            sampler.append_deferred()
            self._written_at = time.monotonic()

    def _write(self, layout: Layout, session: Session, columns: Sequence[NDArray[Any]]) -> None:
        before = self._counts.get(session, 0)
        counts = before + 1 + np.arange(len(columns[0]))
        self._counts[session] = before + len(counts)
        for warmup in (True, False):
            kept = (counts % self._every == 0) & ((counts <= self._num_warmup) == warmup)
            if kept.any():
                block = layout.block([column[kept] for column in columns], session.notes)
                sampler_of(session).append(block, warmup=warmup, every=self._every)


class _Batch:
    """Consecutive draws that are alike in layout and shapes."""

    def __init__(self, session: Session, form: tuple[Layout, list[Any]], write: Write) -> None:
        self.form = form
        self.rows: list[Sequence[NDArray[Any]]] = []
        self._session: Session | None = session
        self._write = write

    def write(self) -> None:
        # A tracer may live on in a compiled function, and should not keep a finished run alive.
        session, rows, self._session, self.rows = self._session, self.rows, None, []
        if session and rows:
            with session.guard("Cannot record some draws"):
                self._write(session, [np.array(column) for column in zip(*rows, strict=True)])

"""Steps under a tf.distribute strategy.

The taps stay in place while all replicas trace their step, so each layer and metric is seen once for
each replica, which adds up to this worker's whole batch. Only the gradients need summing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tb_layerview._core.grouping import grouped
from tb_layerview.keras import _internals, _switches
from tb_layerview.keras._backends import base
from tb_layerview.keras._taps import Applied


def are_several(model: Any) -> bool:
    return bool(model.distribute_strategy.num_replicas_in_sync > 1)


def function(model: Any, mode: str, step: Callable[[Any], Any], around: base.Around) -> base.StepFunction:
    returned: list[Any] = []
    taps: dict[str, Any] = {}

    def noted(data: Any) -> Any:
        with _switches.hearing(taps):  # Each replica runs in a thread of its own.
            returned.append(step(data))
        return returned[-1]

    overrides = {f"{mode}_step": noted, "steps_per_execution": 1, **_internals.UNCOMPILED}
    distributed = base.remade(model, mode, overrides)

    def tapped(batch: Any) -> tuple[Any, dict[str, Any], None]:
        reduced = []

        def run() -> Any:
            returned.clear()
            taps.update(_switches.in_this_thread())
            with _internals.overriding(model, {f"{mode}_step": noted} if mode == "predict" else {}):
                reduced.append(distributed([batch]))
            # A metric is known by the tensor that it returned, which the reduction replaces.
            return returned[0]

        _, aux = around(run, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())
        return reduced[0], aux, None

    compiled = tf.function(tapped, autograph=False, reduce_retracing=True, jit_compile=model.jit_compile)
    return lambda state, batch: (tapped if model.run_eagerly else compiled)(batch)


def summed(strategy: Any, applied: Sequence[Applied], *, full: bool) -> list[Applied]:
    """One call for each optimizer. The sum is a second all-reduce, so only a snapshot makes it."""
    local = len(strategy.extended.worker_devices)

    def total(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group % local]
        )
        return strategy.reduce("SUM", spread, axis=None)

    found = []
    for group in grouped(applied, lambda each: tuple(map(id, each.variables))).values():
        by_variable = zip(*(each.gradients for each in group[-local:]), strict=True)
        found.append(group[-1]._replace(gradients=list(map(total, by_variable)) if full else []))
    return found

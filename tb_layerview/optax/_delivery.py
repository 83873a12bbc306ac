"""Takes an update to the host: a few numbers on every step, and the tensors when it asks for them."""

from __future__ import annotations

import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tb_layerview._core.kinds import UPDATES, WEIGHTS
from tb_layerview._measuring import tracing
from tb_layerview._measuring.jax_tracing import TRACER
from tb_layerview._recorder import active, running_step
from tb_layerview._session.session import Session
from tb_layerview.optax._follower import FAILURE, Follower, Numbers, Tensors, Watch, followers_of
from tb_layerview.optax._layout import Layout

_PROBE = 16
_STEP = jax.ShapeDtypeStruct((), np.int32)
_COPIES = (
    "The optimizer runs under vmap, pmap or shard_map. What is recorded is that of the first copy or device."
)


def deliver(watch: Watch, layout: Layout, tensors: Tensors, numbers: Numbers) -> Any:
    """In a traced function, a value that is always true, and known only once the tensors have been read."""
    trained = [tensors.gradients[path] for path in layout.trained if path in tensors.gradients]
    numbers = numbers._replace(norms=_norms(trained) if trained else None)
    tensors = _needed(tensors, watch.kinds)
    if tracing.current():
        return _Traced(watch, layout).add(numbers, tensors)
    if session := active.current():
        with followers_of(session).lock:
            follower = followers_of(session).of(watch, layout)
            if ticket := follower.begin(jax.device_get(numbers)):
                follower.complete(ticket, tensors)
    return None


def _needed(tensors: Tensors, kinds: frozenset[str]) -> Tensors:
    """What is not recorded need not be kept whole. A little of it shows whether an update was applied."""
    if WEIGHTS in kinds or UPDATES in kinds:
        return tensors
    weights, updates = jax.tree.map(lambda x: x.ravel()[:_PROBE], (tensors.weights, tensors.updates))
    return tensors._replace(weights=weights, updates=updates)


@jax.jit  # type: ignore[untyped-decorator]
def _norms(gradients: list[Any]) -> Any:
    """One pass. Where a square overflows, the host asks for the tensors and takes the norms again."""
    real = [jnp.abs(x) if jnp.iscomplexobj(x) else x for x in gradients]
    return jnp.sqrt(jnp.stack([jnp.sum(jnp.square(x.astype(jnp.float32))) for x in real]))


class _Traced:
    """One update in a traced function. Its host calls use NumPy alone, since JAX may be waiting for them."""

    def __init__(self, watch: Watch, layout: Layout) -> None:
        self._watch, self._layout = watch, layout
        self._running = running_step.for_call(TRACER.function(), self._next_step)
        self._axes, self._thread = TRACER.axes(), threading.current_thread()
        self._has_copies = bool(self._axes)

    def add(self, numbers: Numbers, tensors: Tensors) -> Any:
        TRACER.used = TRACER.has_pure_calls = TRACER.copies().first_only = True
        of_one_copy = jax.custom_batching.custom_vmap(lambda tree: tree)

        # Otherwise both sides of the branch would run for every copy, on every step.
        @of_one_copy.def_vmap  # type: ignore[untyped-decorator]
        def first(size: int, batched: list[Any], tree: Any) -> tuple[Any, Any]:
            self._has_copies = True
            tree = jax.tree.map(lambda x, has_copies: x[0] if has_copies else x, tree, batched[0])
            return of_one_copy(tree), jax.tree.map(lambda _: False, tree)

        read = self._call(*of_one_copy((numbers, tensors, TRACER.copy_number())))
        return None if self._axes else read  # It differs by device, which updates are not allowed to.

    def _call(self, numbers: Numbers, tensors: Tensors, device: Any) -> Any:
        # With an operand that changes, no compiler can take this "pure" call out of a loop.
        changing = [x.ravel()[:1] for x in list((tensors.weights or tensors.updates).values())[:1]]
        # Each operand of a host call costs about as much as all that we do with it, so there is one.
        parts, structure = jax.tree.flatten((numbers, device, changing))
        shapes = [jnp.shape(part) for part in parts]
        packed = jnp.concatenate([jnp.real(part).astype(jnp.float32).ravel() for part in parts])

        def begin(vector: Any) -> np.int32:
            pieces = np.split(np.asarray(vector), np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
            return self._begin(*structure.unflatten(map(np.reshape, pieces, shapes))[:2])

        step = jax.pure_callback(begin, _STEP, packed)

        def send() -> Any:
            if self._axes:  # Nothing reads the result there, so only an effect keeps the call.
                jax.debug.callback(self._complete, step, tensors)
                return step
            # One effect, even in a branch that is not taken, puts every call on JAX's slow dispatch.
            return jax.pure_callback(self._complete, _STEP, step, tensors)

        return jax.lax.cond(step > 0, send, lambda: jnp.zeros_like(step)) >= 0

    def _follower(self, session: Session) -> Follower:
        return followers_of(session).of(self._watch, self._layout)

    def _next_step(self, session: Session) -> int:
        with followers_of(session).lock, session.guard(FAILURE):
            step = self._follower(session).next_step()
            return session.step if step is None else step
        return session.step

    def _begin(self, numbers: Numbers, device: Any) -> np.int32:
        if (session := active.current(self._thread)) and not device:
            self._running(session)
            with followers_of(session).lock, session.guard(FAILURE):
                if self._has_copies:
                    session.notes.add(_COPIES)
                return np.int32(self._follower(session).begin(numbers, compiled=True))
        return np.int32(0)

    def _complete(self, step: Any, tensors: Tensors) -> np.int32:
        if session := active.current(self._thread):
            with followers_of(session).lock, session.guard(FAILURE):
                self._follower(session).complete(int(np.asarray(step)), jax.tree.map(np.asarray, tensors))
        return np.int32(0)

"""What the callback needs from a backend. The defaults suit one that keeps state in variables."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from tb_layerview.keras import _internals
from tb_layerview.keras._taps import Applied

Around = Callable[[Callable[[], Any], Any], tuple[Any, dict[str, Any]]]
"""Runs a step, given with the region it is traced in, and returns its outputs and our auxiliary outputs."""

StepFunction = Callable[[Any, Any], tuple[Any, dict[str, Any], Any]]
"""From a state and one batch to the step's outputs, our auxiliary outputs and the next state."""

OUTPUTS, AUX = "layerview_outputs", "layerview_aux"


class Summaries:
    """Collects the user's own `tf.summary` calls in a step. Only TensorFlow has any."""

    step: int | None = None
    """Their default step; None while they are not to be written."""

    def writer(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def take(self) -> bytes:
        """The framed events of the step that has just run."""
        return b""


class Backend(abc.ABC):
    """`mode` is "train", "test" or "predict". Only JAX has a state; elsewhere it is None."""

    traces = True
    """Whether a compiled step runs Python only while it is traced."""

    runs_ahead = False
    """Whether a step returns before its results are there."""

    @abc.abstractmethod
    def batches(self, model: Any, mode: str, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The state and the batches of one call to Keras's step function."""

    @abc.abstractmethod
    def function(self, model: Any, mode: str, original: Any, around: Around | None) -> StepFunction:
        """Keras's own step function for one batch, with its step run by `around` if given."""

    def state_in(self, arguments: Sequence[Any]) -> Any:
        return None

    def returned(self, outputs: Any, state: Any) -> Any:
        """What Keras expects from its step function."""
        return outputs

    def obstacle(self, model: Any) -> str | None:
        """Why this model's steps cannot be tapped."""
        return None

    def over_replicas(self, model: Any, applied: list[Applied], *, full: bool) -> list[Applied]:
        """The optimizers' calls with the gradients of the global batch, where replicas each made one."""
        return applied

    def is_compiled(self, model: Any) -> bool:
        return bool(model.jit_compile and not model.run_eagerly)

    def host_calls_work(self, model: Any) -> bool:
        return True

    def summaries(self, model: Any) -> Summaries:
        return Summaries()

    def build(self, model: Any, mode: str, batch: Any) -> None:  # noqa: B027
        """Creates the weights of a model that is built at its first batch."""

    def reader(self, model: Any) -> Callable[[Any, Any], Any]:
        """A function from a state and a variable to the variable's value."""
        return lambda state, variable: variable.value

    @abc.abstractmethod
    def keep(self, value: Any) -> Any:
        """A weight's value, safe from the next update."""

    def reach(self, tensor: Any, region: Any) -> Any:
        """The tensor as the step can return it; None if it is inside control flow."""
        return tensor

    def relay(self, tensor: Any, region: Any, receive: Callable[[Any], None]) -> bool:
        """Sends a tensor from inside control flow to the host, if that is possible."""
        return False

    def await_relayed(self) -> None:  # noqa: B027
        """Returns once all that a step has relayed has arrived."""

    def dense(self, tensor: Any) -> Any:
        """The stored elements of a sparse or ragged tensor; any other as it is."""
        return tensor

    def condenser(self, model: Any) -> Callable[[Any], Any] | None:
        """A function from a layer's outputs to something smaller that is as finite, if that saves time."""
        return None

    def squares(self, tensors: Sequence[Any]) -> Any:
        """The vector of each tensor's sum of squares."""
        return ops.stack([ops.sum(ops.square(ops.cast(tensor, "float32"))) for tensor in tensors])

    def all_finite(self, tensors: Sequence[Any]) -> Any:
        totals = [ops.sum(ops.cast(tensor, "float32")) for tensor in tensors]
        return ops.isfinite(sum(totals[1:], totals[0]))


def remade(model: Any, mode: str, attributes: Mapping[str, Any]) -> Any:
    """The step function that Keras makes while the model has these attributes."""
    with _internals.overriding(model, {f"{mode}_function": None, **attributes}):
        getattr(model, f"make_{mode}_function")(force=True)
        return getattr(model, f"{mode}_function")


def unbundled(outputs: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(outputs, dict) and AUX in outputs:
        return outputs[OUTPUTS], outputs[AUX]
    return outputs, {}

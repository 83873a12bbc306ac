"""Checks the arguments that the tracers and `sample_chain` share."""

from __future__ import annotations

from collections.abc import Iterable

from tb_layerview._core import limits, paths
from tb_layerview._core.errors import ArgumentError, ArgumentTypeError
from tb_layerview._measuring.tensorflow_tracing import TRACER
from tb_layerview._session.arguments import check_step


def check_count(value: object, argument: str, least: int = 0) -> int:
    count = check_step(value, argument)
    if count < least:
        raise ArgumentError(f"{argument} must be at least {least}; got {count}.")
    return count


def check_function(value: object, argument: str) -> None:
    if value is not None and not callable(value):
        raise ArgumentTypeError(f"{argument} must be a function or None, not {type(value).__name__}.")


def check_names(names: object) -> list[str] | None:
    if names is None:
        return None
    given = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    checked = [paths.join("", limits.check_name(name, "Each of names")) or "_" for name in given]
    if len(set(checked)) < len(checked):
        raise ArgumentError(f"names must differ from each other; got {checked}.")
    return checked


def refuse_xla(tracer: str, remedy: str) -> None:
    if TRACER.forbidding_function() is not None:
        raise ArgumentError(f"{tracer} cannot write from code that XLA compiles. {remedy}")

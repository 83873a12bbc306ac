"""Which inputs each output of a traced function is computed from."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Literal


def of(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    """Each value is a set of bits, and has those of all that it is computed from."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Iterable[Any]) -> list[int]:
        return [0 if isinstance(each, Literal) else known.get(each, 0) for each in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _through(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _through(equation: Any, inputs: list[int]) -> list[int]:
    if equation.primitive.name == "cond":
        # The choice, as of `apply_if_finite`, looks at every gradient and moves no weight.
        branches = [of(branch.jaxpr, inputs[1:]) for branch in equation.params["branches"]]
        return [_union(each) for each in zip(*branches, strict=True)]
    if equation.primitive.name in ("jit", "pjit"):
        return of(equation.params["jaxpr"].jaxpr, inputs)
    return [_union(inputs)] * len(equation.outvars)


def _union(values: Iterable[int]) -> int:
    return functools.reduce(operator.or_, values, 0)

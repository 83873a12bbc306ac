"""Frozen dataclasses to JSON and back, with every field checked against its annotation."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, TypeVar

import msgspec

from tb_layerview._core.limits import MAX_STEP
from tb_layerview._events.payload import require

T = TypeVar("T")


def to_json(value: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return {f.name: getattr(value, f.name) for f in fields(value) if getattr(value, f.name) != f.default}


def from_json(cls: type[T], data: object) -> T:
    """Ignores fields that it does not know, so that a later release may add some."""
    record = msgspec.convert(data, cls)
    require(_fit_arrays(tuple(vars(record).values())))
    return record


def _fit_arrays(values: tuple[object, ...]) -> bool:
    """Whether the integers are small enough for NumPy's."""
    return all(
        _fit_arrays(each) if isinstance(each, tuple) else not isinstance(each, int) or abs(each) <= MAX_STEP
        for each in values
    )

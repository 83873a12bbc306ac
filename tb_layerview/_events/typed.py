"""Frozen dataclasses to JSON and back, with every field checked against its annotation."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from tb_layerview._core.limits import MAX_STEP
from tb_layerview._events.payload import require

T = TypeVar("T")


def to_json(value: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return {f.name: getattr(value, f.name) for f in fields(value) if getattr(value, f.name) != f.default}


def from_json(cls: type[T], data: object) -> T:
    """Ignores fields that it does not know, so that a later release may add some."""
    require(isinstance(data, dict))
    readers = _field_readers(typing.cast(Any, cls))
    given = typing.cast("dict[str, object]", data)
    return cls(**{name: readers[name](value) for name, value in given.items() if name in readers})


@functools.cache
def _field_readers(cls: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(cls).items()}


def _reader(hint: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(hint)
    inner = _reader(typing.get_args(hint)[0]) if origin else None

    def read(value: Any) -> Any:
        if inner and origin in (types.UnionType, typing.Union):
            return None if value is None else inner(value)
        if inner:
            require(isinstance(value, list))
            return tuple(map(inner, value))
        if hint is float and type(value) is int:
            return float(value)
        require(type(value) is hint and (hint is not int or abs(value) <= MAX_STEP))
        return value

    return read

"""Finds the adapter for a value, without importing a library that the user has not."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from tb_layerview._arrays.adapter import Adapter
from tb_layerview._core.pieces import Piece

NUMPY = Adapter()
_LIBRARIES = ("torch", "jax", "tensorflow")
_by_type: dict[type, Adapter] = {}


def unwrap(value: Any) -> Any:
    """The backend's tensor behind a Keras variable; any other value as it is."""
    variable = getattr(sys.modules.get("keras"), "Variable", None)
    return value.value if variable is not None and isinstance(value, variable) else value


def adapter_for(value: Any) -> Adapter | None:
    """None if the value is no array or number."""
    if adapter := _by_type.get(type(value)):
        return adapter
    if NUMPY.owns(value):
        return _by_type.setdefault(type(value), NUMPY)
    if isinstance(value, (dict, list, str)) or value is None:
        return None
    for library in _LIBRARIES:
        if sys.modules.get(library) is not None:
            found: Adapter = importlib.import_module(f"{__package__}.{library}_adapter").ADAPTER
            if found.owns(value):
                return _by_type.setdefault(type(value), found)
    return None


def adapter_of(value: Any) -> Adapter:
    """For a value that is known to be an array, or something that NumPy can convert."""
    return adapter_for(value) or NUMPY


def is_spread(value: Any) -> bool:
    return adapter_of(value).is_spread(value)


def pieces_of(*values: Any) -> list[Piece]:
    return [piece for value in values for piece in adapter_of(value).pieces(value)]

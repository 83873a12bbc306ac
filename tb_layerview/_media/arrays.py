"""A user's array, brought to the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._measuring.adapter import is_real
from tb_layerview._measuring.dispatch import adapter_for, unwrap


def host_array(value: Any, what: str, expected: str) -> NDArray[Any]:
    """May be a view of `value`. `what` names the entry in errors."""
    value = unwrap(value)
    if adapter := adapter_for(value):
        if adapter.is_traced(value):
            raise ArgumentTypeError(
                f"{what} is being traced and has no value yet; log it outside compiled code."
            )
        if not adapter.is_real(value):
            raise ArgumentTypeError(f"{what} has dtype {value.dtype}; it must be {expected}.")
        return adapter.to_numpy(value)
    try:
        if isinstance(value, (list, tuple)) and value and not np.isscalar(value[0]):
            return np.stack([host_array(item, what, expected) for item in value])
        array = np.asarray(value)
    except ArgumentTypeError:
        raise
    except ValueError as error:
        raise ArgumentTypeError(f"{what} has parts of different shapes; it must be {expected}.") from error
    if not is_real(array.dtype):
        raise ArgumentTypeError(f"{what} is a {type(value).__name__}; it must be {expected}.")
    return array

"""What measuring on an accelerator needs from an array library."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Operations(Hashable, Protocol):
    """Operations on one device, by which instances are equal. Only `to_numpy` waits for it.

    Unless it is given an axis, an operation works along the last axis of a matrix, and returns a matrix.
    """

    @property
    def xp(self) -> Any:
        """The module with `concat`, `cumsum`, `floor`, `maximum`, `minimum`, `reshape` and `where`."""

    @property
    def compiles(self) -> bool:
        """Whether `run` compiles its function, which then pays only for many tensors at once."""

    def run(self, function: Callable[[Any, Any, Any], Any], static: Hashable, arrays: Any) -> Any:
        """`function(self, static, arrays)`, where `arrays` are nested in lists and tuples."""

    def after(self, arrays: Any, earlier: Any) -> Any:
        """`arrays`, such that a compiler starts no work on them before it has `earlier`."""

    def working_dtype(self, values: Any) -> np.dtype[Any] | None:
        """float32 or float64, whichever holds the values. None if the device cannot measure them."""

    def put(self, values: Any) -> Any:
        """A NumPy array, or a tensor from elsewhere, on this device."""

    def constant(self, make: Callable[..., NDArray[Any]], *arguments: Hashable) -> Any:
        """`make(*arguments)`, which is sent to the device once."""

    def copy(self, values: Any) -> Any: ...
    def to_numpy(self, values: Any) -> NDArray[Any]: ...
    def cast(self, values: Any, dtype: np.dtype[Any]) -> Any: ...
    def min(self, values: Any) -> Any: ...
    def max(self, values: Any) -> Any: ...
    def sum(self, values: Any) -> Any: ...
    def sort(self, values: Any) -> Any: ...

    def integers(self, values: Any) -> Any:
        """Rounded towards zero, in the type of counts and positions."""

    def count(self, flags: Any, axes: Sequence[int] = (-1,)) -> Any:
        """How many are true. The axes stay, with a length of 1."""

    def take(self, values: Any, positions: Any) -> Any:
        """The same positions of every row."""

    def take_each(self, values: Any, positions: Any) -> Any:
        """Each row's own positions."""

    def search(self, ordered: Any, edges: Any) -> Any:
        """How many of a sorted row's values lie below each of its edges."""

    def count_below(self, values: Any, edges: Any) -> Any:
        """As `search`, for values in any order, without NaN, and rising edges."""

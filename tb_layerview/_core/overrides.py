"""Replaces a method of one object, and puts it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def place(owner: Any, name: str, function: Callable[..., Any]) -> Callable[[], None]:
    """Returns what undoes it. That leaves alone whatever has been put on top since."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = function

    def undo() -> None:
        if attributes.get(name) is function:
            del attributes[name]
            attributes.update(before)

    return undo

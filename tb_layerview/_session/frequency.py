"""How often snapshots are taken, as users spell it."""

from __future__ import annotations

import numbers
import re
from typing import NamedTuple

from tb_layerview._core.errors import ArgumentError

_FORM = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)?\s*([a-z]*)")
_UNITS = {"step": ("steps", 1), "epoch": ("epochs", 1), "second": ("seconds", 1), "minute": ("seconds", 60)}


class Frequency(NamedTuple):
    unit: str
    """One of "auto", "never", "steps", "epochs" and "seconds"."""
    every: float = 0


def parse(value: object, *, epochs: bool) -> Frequency:
    """`epochs` says whether the caller knows of epochs."""
    frequency = _parse(value)
    forms = "'auto', '100 steps', '30 seconds', '5 minutes', " + ("'epoch', '2 epochs', " if epochs else "")
    if frequency is None:
        meant = _likely_spellings(value, epochs=epochs)
        doubt = f" Did you mean {' or '.join(map(repr, meant))}?" if meant else ""
        raise ArgumentError(
            f"histogram_freq={value!r} is not a frequency.{doubt} Valid forms: {forms}0 or None."
        )
    if frequency.unit == "epochs" and not epochs:
        raise ArgumentError(
            f"histogram_freq={value!r} counts epochs, which a Recorder does not know of. "
            f"Valid forms: {forms}0 or None."
        )
    return frequency


def _likely_spellings(value: object, *, epochs: bool) -> list[str]:
    """The valid ones with the same number, whose unit starts with the same letter."""
    match = _FORM.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        return []
    units = [unit for unit in _UNITS if unit[0] == match[2][:1] and (epochs or unit != "epoch")]
    return [text for unit in units if _parse(text := f"{match[1] or 1} {unit}s")]


def _parse(value: object) -> Frequency | None:
    if value is None:
        return Frequency("never")
    if isinstance(value, numbers.Real):
        value = repr(float(value))
    if not isinstance(value, str):
        return None
    text = value.strip().lower()
    if text == "auto":
        return Frequency("auto")
    match = _FORM.fullmatch(text)
    name = (match[2] or "epoch").removesuffix("s") if match and text else ""
    if match is None or name not in _UNITS:
        return None
    unit, factor = _UNITS[name]
    every = float(match[1] or 1) * factor
    if unit != "seconds" and not every.is_integer():
        return None
    return Frequency(unit, every) if every else Frequency("never")

"""From a user's batches and figures to 8-bit pixels."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import limits, pictures
from tb_layerview._core.errors import ArgumentTypeError
from tb_layerview._media.arrays import host_array

Pixels = NDArray[np.uint8]
"""[height, width, channels], with 1, 3 or 4 channels."""

_CHANNELS = (1, 3, 4)
_EXPECTED = "an image or a batch of images (1, 3 or 4 channels, first or last), or a Matplotlib figure"


def named_images(values: object, prefix: str = "") -> dict[str, list[Pixels]]:
    """Copies, by name. Mappings nest with "/"."""
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(
            f"Images need names: pass a mapping such as {{'samples': batch}}, not {type(values).__name__}."
        )
    found = {}
    for key, value in values.items():
        name = limits.check_name(f"{prefix}{key}" if prefix else key, "An image's name")
        if isinstance(value, Mapping):
            found.update(named_images(value, name + "/"))
        else:
            found[name] = images_of(value, f"The image {name!r}")
    return found


def images_of(value: Any, what: str, count: int | None = None) -> list[Pixels]:
    """`count`, if the number of images is known, settles what three axes mean."""
    if _is_instance(value, "matplotlib.figure", "Figure"):
        return [_rendered(value)]
    if _is_instance(value, "PIL.Image", "Image"):
        return [np.array(value.convert("RGBA"))]
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (list, tuple, int, float)):
        return [image for item in value for image in images_of(item, what)]
    array = host_array(value, what, _EXPECTED)
    batch = _channels_last(array, count)
    if batch is None or not array.size:
        raise ArgumentTypeError(f"{what} has shape {array.shape}; it must be {_EXPECTED}.")
    return list(_eight_bit(batch))


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _rendered(figure: Any) -> Pixels:
    from PIL import Image

    file = io.BytesIO()
    figure.savefig(file, format="png", dpi="figure", pil_kwargs={"compress_level": 0})
    return np.array(Image.open(file).convert("RGBA"))


def _channels_last(array: NDArray[Any], count: int | None) -> NDArray[Any] | None:
    if array.ndim == 2:
        return array[None, ..., None]
    if array.ndim == 3:
        single = array.shape[0] in _CHANNELS or array.shape[2] in _CHANNELS
        array = array[None] if single and count in (None, 1) else array[..., None]
    if array.ndim != 4:
        return None
    if array.shape[3] in _CHANNELS:
        return array
    return np.moveaxis(array, 1, 3) if array.shape[1] in _CHANNELS else None


def _eight_bit(batch: NDArray[Any]) -> Pixels:
    """Floats run from 0 to 1 and integers to 255. Values beyond widen the scale, and are never clipped."""
    if batch.dtype == np.uint8:
        return np.array(batch, order="C")
    values = batch.astype(np.float64 if batch.itemsize > 4 else np.float32, order="C")
    finite = np.isfinite(values)
    low = float(values.min(initial=0, where=finite))
    high = float(values.max(initial=255 if batch.dtype.kind in "iu" else 1, where=finite))
    shares = (np.where(finite, values, 0) / 2 - low / 2) / (high / 2 - low / 2)
    pixels: Pixels = np.rint(shares * 255).astype(np.uint8)
    if not finite.all():
        pixels = pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else pixels
        pixels[~finite.all(axis=3)] = (*pictures.NON_FINITE, 255)[: pixels.shape[3]]
    return pixels

"""Images as PNG, in the summaries that the stock Images tab reads."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto import summary_pb2, types_pb2

from tb_layerview._core import pictures
from tb_layerview._events import summaries

PLUGIN = "images"
FIRST_IMAGE = 2
"""A summary's first two entries are a width and a height."""

LEGEND = "Weights: blue below zero, white at zero, red above; yellow is NaN or Inf."
"""Also tells the pictures of weights from other images."""

_LIMIT = "layerview-limit"


def weight_tag(path: str) -> str:
    """As the stock Keras callback has it."""
    return f"{path}/image"


def png(pixels: NDArray[np.uint8]) -> bytes:
    """`pixels` are [height, width, channels]."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def limit_of(data: bytes) -> float | None:
    match = re.search(rb"tEXt%b\0(\d\.\d{3}e[+-]\d{2,3});" % _LIMIT.encode(), data[:2048])
    return float(match[1]) if match else None


def frame(tag: str, images: Sequence[NDArray[np.uint8]], step: int) -> bytes:
    return summaries.frame_value(_value(tag, images[0].shape, [png(image) for image in images]), step)


def frame_weight(path: str, picture: pictures.Picture, step: int) -> bytes:
    from PIL import Image, PngImagePlugin

    image, file, text = Image.fromarray(picture.codes), io.BytesIO(), PngImagePlugin.PngInfo()
    image.putpalette(pictures.PALETTE.tobytes())
    # A tag's metadata is that of its first point, so what changes travels in the file.
    text.add_text(_LIMIT, f"{picture.limit:.3e};")
    image.save(file, "PNG", pnginfo=text, compress_level=1)
    value = _value(weight_tag(path), picture.codes.shape, [file.getvalue()])
    value.metadata.summary_description = LEGEND
    return summaries.frame_value(value, step)


def _value(tag: str, shape: tuple[int, ...], files: list[bytes]) -> summary_pb2.Summary.Value:
    value = summary_pb2.Summary.Value(tag=tag.encode(errors="replace"))
    value.metadata.plugin_data.plugin_name = PLUGIN
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.dim.add(size=FIRST_IMAGE + len(files))
    value.tensor.string_val.extend([b"%d" % shape[1], b"%d" % shape[0], *files])
    return value

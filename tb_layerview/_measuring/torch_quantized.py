"""Knows the quantized tensors of bitsandbytes, torchao and torch.ao, and has each library decode its own."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import linear

from tb_layerview._measuring.quantized import SHARDED, Quantized

_NO_SCALES = "An 8-bit weight leaves its scales with its layer. Use watch, or log the model's state_dict()."
_NO_WAY = "Quantized weights of the class {} are counted, but have no histograms: torchao cannot decode them."
_DECODERS = ("get_original_weight", "to_original_precision", "dequantize")
_STATE = ".quant_state.bitsandbytes__"
_ROWS = 1024


def of(tensor: Any, layer: Any = None) -> Quantized | None:
    """None for an ordinary tensor. A `layer` of bitsandbytes may hold the scales of its weight."""
    if tensor.is_quantized:
        return Quantized(name_of(tensor.dtype), tuple(tensor.shape), tensor.dequantize)
    if layer is None and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return None
    if bnb := sys.modules.get("bitsandbytes"):
        for state in (getattr(holder, "quant_state", None) for holder in (tensor, layer)):
            if isinstance(state, bnb.functional.QuantState):
                return _of_4_bits(bnb, tensor, state)
        scales = [getattr(holder, "SCB", None) for holder in (tensor, getattr(layer, "state", None))]
        scale = next((each for each in scales if each is not None), None)
        if tensor.dtype == torch.int8 and (scale is not None or isinstance(tensor, bnb.nn.Int8Params)):
            return _of_8_bits(bnb, tensor, scale)
    return _of_torchao(tensor) if _is_of_torchao(type(tensor)) else None


def joined(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """In a state dict of bitsandbytes, one entry in place of each weight's codes and scales."""
    found, bnb = dict(tensors), sys.modules["bitsandbytes"]
    for key in tensors:
        if _STATE in key and (path := key.partition(_STATE)[0]) in found:
            parts = {name: found.pop(name) for name in tensors if name.startswith(f"{path}.")}
            state = bnb.functional.QuantState.from_dict(parts, found[path].device)
            found[path] = _of_4_bits(bnb, found[path], state)
        elif key.endswith("SCB") and (path := key.removesuffix("SCB") + "weight") in found:
            found.pop(f"{path}_format", None)
            found[path] = _of_8_bits(bnb, found[path], found.pop(key))
    return found


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _of_4_bits(bnb: Any, tensor: Any, state: Any) -> Quantized:
    shape, packed = tuple(state.shape), tensor.detach()
    storage = state.quant_type + ("" if packed.dtype == torch.uint8 else f" in {name_of(packed.dtype)}")
    # The library's kernels would read past the end of a shard.
    if not _is_here(packed) or packed.nbytes != math.ceil(math.prod(shape) / 2):
        return Quantized(storage, shape, SHARDED)
    codes = packed.reshape(-1, 1).view(torch.uint8).reshape(-1, 1)
    decode = functools.partial(bnb.functional.dequantize_4bit, codes, state)
    if getattr(state, "packing_format_for_cpu", False):  # Evaluation on some CPUs reorders the codes.
        decode = functools.partial(
            _by_product, lambda x: bnb.matmul_4bit(x, packed, state), shape, state.dtype, packed.device
        )
    return Quantized(
        storage, shape, decode, [codes, state.absmax, *([state.state2.absmax] if state.nested else [])]
    )


def _of_8_bits(bnb: Any, tensor: Any, scale: Any) -> Quantized:
    shape, codes = tuple(tensor.shape), tensor.detach()
    if scale is None or not _is_here(codes) or shape[:-1] != tuple(scale.shape):
        return Quantized("int8", shape, _NO_SCALES if scale is None else SHARDED)
    return Quantized(
        "int8", shape, lambda: bnb.functional.int8_vectorwise_dequant(codes, scale), [codes, scale]
    )


def _is_here(tensor: Any) -> bool:
    return not (tensor.is_meta or hasattr(tensor, "placements"))


def _is_of_torchao(cls: type) -> bool:
    return hasattr(cls, "__tensor_flatten__") and any(
        c.__module__.startswith("torchao.") for c in cls.__mro__
    )


def _of_torchao(tensor: Any) -> Quantized:
    cls, shape = type(tensor), tuple(tensor.shape)
    stored = [getattr(tensor, name).detach() for name in tensor.__tensor_flatten__()[0]]
    codes = max(stored, key=lambda each: each.numel())
    if codes.shape == shape and codes.dtype == tensor.dtype:  # Only its products are quantized.
        return Quantized(None, shape, lambda: codes, [codes])
    storage = name_of(getattr(tensor, "target_dtype", codes.dtype))
    if codes.shape != shape:
        storage = cls.__name__.removesuffix("Tensor").lower()
        storage = "int4" if storage.startswith("int4") else storage
    # Every tensor inherits a `dequantize`, which few of these implement.
    own = [name for name in _DECODERS if getattr(cls, name, None) is not getattr(torch.Tensor, name, None)]
    decode: Callable[[], Any] | str = _NO_WAY.format(cls.__name__)
    if own:
        decode = torch.no_grad()(getattr(tensor, own[0]))
    elif len(shape) == 2:
        decode = functools.partial(
            _by_product, lambda x: linear(x, tensor), shape, tensor.dtype, tensor.device
        )
    return Quantized(storage, shape, decode, stored)


def _by_product(product: Callable[[Any], Any], shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """Where only a kernel knows the layout: the weight's product with the identity, some rows at a time."""
    columns = torch.arange(shape[1], device=device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return torch.cat(
            [product((rows[:, None] == columns).to(dtype)).T for rows in columns.split(_ROWS)], 1
        )

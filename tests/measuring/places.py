"""Tensors of each library, in host memory or taking the path of an accelerator."""

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch

from tb_layerview._measuring.dispatch import adapter_of


def to_torch(array):
    if array.dtype.type.__module__ == "ml_dtypes":
        return torch.tensor(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


LIBRARIES = {"numpy": np.array, "tensorflow": tf.constant, "jax": jnp.asarray, "torch": to_torch}
DEVICES = [(name, "device") for name in ("tensorflow", "jax", "torch")]
PLACES = [*((name, "host") for name in LIBRARIES), *DEVICES]


def converter(library, place, monkeypatch):
    convert = LIBRARIES[library]
    value = convert(np.ones(1, np.float32))
    if place == "device":
        monkeypatch.setattr(type(adapter_of(value)), "on_host", lambda self, value: False)
    assert bool(adapter_of(value).operations(value)) == (place == "device")
    return convert

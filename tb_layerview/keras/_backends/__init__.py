"""How each Keras backend runs a step. A backend's file holds all uses of its private names."""

from __future__ import annotations

import importlib

import keras

from tb_layerview._core.errors import ArgumentError
from tb_layerview.keras._backends.base import Backend


def current() -> Backend:
    name = keras.config.backend()
    if name not in ("tensorflow", "jax", "torch"):
        raise ArgumentError(f"LayerView works on the backends tensorflow, jax and torch, not on {name}.")
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend

"""Describes a sampler in plain words and numbers, to tell whether a checkpoint is its own."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tb_layerview.tfp._layout import find

Fingerprint = dict[str, str]

_WITHOUT_EFFECT = ("name", "validate_args", "parallel_iterations")
_MOST_DIFFERENCES = 5


def of_structure(title: str, structure: Any) -> Fingerprint:
    """The dtype and shape of each tensor."""
    if tf.nest.is_nested(structure):
        fields = structure._asdict() if hasattr(structure, "_asdict") else structure
        children = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        return {k: v for name, child in children for k, v in of_structure(f"{title}.{name}", child).items()}
    tensors = map(tf.convert_to_tensor, tf.nest.flatten(structure, expand_composites=True))
    return {title: ", ".join(f"{tensor.dtype.name}{tensor.shape.as_list()}" for tensor in tensors)}


def of_settings(title: str, value: Any) -> Fingerprint:
    """The classes and numbers that make up a kernel. Functions cannot be compared."""
    if isinstance(value, (tfp.mcmc.TransitionKernel, tfp.bijectors.Bijector, tfp.distributions.Distribution)):
        found = {title: type(value).__name__}
        for name, child in (getattr(value, "parameters", None) or {}).items():
            if name not in _WITHOUT_EFFECT:
                found.update(of_settings(f"{title}.{name}", child))
        return found
    if isinstance(value, (Mapping, list, tuple)):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for name, child in children for k, v in of_settings(f"{title}.{name}", child).items()}
    if isinstance(value, (int, float, np.ndarray, np.generic, tf.Tensor)):
        array = np.asarray(value)
        digest = f"an array {list(array.shape)} with checksum {zlib.crc32(array.tobytes()):08x}"
        return {title: str(array) if array.size <= 4 else digest}
    return {}


def differences(stored: Fingerprint, given: Fingerprint) -> list[str]:
    found = [
        f"{key} was {stored.get(key, 'absent')} and is now {given.get(key, 'absent')}"
        for key in {**stored, **given}
        if stored.get(key) != given.get(key)
    ]
    more = len(found) - _MOST_DIFFERENCES
    return found[:_MOST_DIFFERENCES] + ([f"and {more} more"] if more > 0 else [])


def target_differences(kernel: Any, state: Any, results: Any) -> list[str]:
    """Whether the kernel still gives a stored state its stored log-probability."""
    stored = np.ravel(find(results, "target_log_prob"))

    def evaluate() -> Any:
        return np.ravel(find(kernel.bootstrap_results(state), "target_log_prob"))

    now = evaluate()
    # Rounding differs between compiled and eager code, and through a bijector and back.
    changed = np.isfinite(now) & ~np.isclose(now, stored, rtol=1e-3, atol=0.05)
    # A target that draws minibatches differs from itself, and cannot be checked.
    if not changed.size or not changed.all() or not np.allclose(now, evaluate(), rtol=1e-6):
        return []
    return [f"the log-probability of the last state was {stored[0]:.6g} and is now {now[0]:.6g}"]

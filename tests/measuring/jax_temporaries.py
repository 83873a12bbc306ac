"""Prints the bytes of temporaries that XLA needs for the updates of so many large weights."""

import sys

import jax
import numpy as np

from tb_layerview._measuring import reduction
from tb_layerview._measuring.jax_operations import JaxOperations


def temporaries(depth):
    layout = reduction.Layout(2**22, np.dtype(np.float32), 1, None, None)
    weights = [jax.ShapeDtypeStruct((2048, 2048), np.float32)]
    blocks = [reduction.Inputs(weights, weights, None, None, None)] * depth
    reduce = jax.jit(reduction.reduce, static_argnums=(0, 1))
    compiled = reduce.lower(JaxOperations(jax.devices()[0]), (layout,) * depth, blocks).compile()
    return compiled.memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    print(*(temporaries(int(depth)) for depth in sys.argv[1:]))

"""Watches TensorFlow Probability's samplers and variational fits."""

from tb_layerview.tfp._blocks import sample_chain
from tb_layerview.tfp._chain_tracer import chain_tracer
from tb_layerview.tfp._vi_tracer import vi_tracer

__all__ = ["chain_tracer", "sample_chain", "vi_tracer"]

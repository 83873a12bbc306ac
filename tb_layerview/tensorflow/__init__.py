"""For TensorFlow loops."""

from tb_layerview.tensorflow.graph import log_graph

__all__ = ["log_graph"]

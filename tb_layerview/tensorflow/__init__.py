"""For TensorFlow loops."""

from tb_layerview.tensorflow._graph import log_graph

__all__ = ["log_graph"]

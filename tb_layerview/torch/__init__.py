"""For PyTorch loops."""

from tb_layerview.torch._graph import log_graph
from tb_layerview.torch._watching import watch

__all__ = ["log_graph", "watch"]

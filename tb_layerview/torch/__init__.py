"""For PyTorch loops."""

from tb_layerview.torch._watching import watch
from tb_layerview.torch.graph import log_graph

__all__ = ["log_graph", "watch"]

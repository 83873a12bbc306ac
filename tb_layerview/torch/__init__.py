"""For PyTorch loops."""

from tb_layerview.torch.graph import log_graph
from tb_layerview.torch.watching import watch

__all__ = ["log_graph", "watch"]

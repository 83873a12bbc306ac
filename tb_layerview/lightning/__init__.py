"""Recording under Lightning's Trainer."""

from tb_layerview.lightning._callback import LayerView

__all__ = ["LayerView"]

"""Recording under the Hugging Face Trainer."""

from tb_layerview.transformers._callback import LayerView

__all__ = ["LayerView"]

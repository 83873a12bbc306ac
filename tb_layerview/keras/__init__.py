"""Recording Keras 3 models, on any backend."""

from tb_layerview.keras._callback import LayerView
from tb_layerview.keras._log_weights import log_weights
from tb_layerview.keras.graph import log_graph

__all__ = ["LayerView", "log_graph", "log_weights"]

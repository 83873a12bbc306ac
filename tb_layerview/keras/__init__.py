"""Recording Keras 3 models, on any backend."""

from tb_layerview.keras._callback import LayerView
from tb_layerview.keras._graph import log_graph
from tb_layerview.keras._log_weights import log_weights

__all__ = ["LayerView", "log_graph", "log_weights"]

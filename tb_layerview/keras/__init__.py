"""Recording Keras 3 models, on any backend."""

__all__: list[str] = []

"""For PyTorch loops."""

__all__: list[str] = []

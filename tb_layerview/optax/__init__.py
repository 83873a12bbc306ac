"""Recording from an Optax optimizer."""

from tb_layerview.optax._watching import watch

__all__ = ["watch"]

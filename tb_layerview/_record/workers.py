"""Which process of a distributed job writes the log."""

from __future__ import annotations

import sys


def is_chief() -> bool:
    """True outside distributed jobs. Looks only at frameworks that are already running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return True

import importlib

import pytest


@pytest.fixture(params=["with_keras", "with_watch"])
def framework(request):
    """A module with `train(job, log_dir)`, and with `KERNEL`, its name for a dense layer's matrix."""
    return importlib.import_module(f"tests.contract.{request.param}")

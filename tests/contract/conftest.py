import importlib

import pytest

FRAMEWORKS = ["with_keras", "with_watch", "with_transformers", "with_lightning", "with_optax"]


def pytest_generate_tests(metafunc):
    """An Optax optimizer sees neither the forward pass nor the end of the run."""
    beyond = metafunc.definition.get_closest_marker("beyond_the_optimizer")
    metafunc.parametrize("framework", FRAMEWORKS[:-1] if beyond else FRAMEWORKS, indirect=True)


@pytest.fixture
def framework(request):
    """A module with `train(job, log_dir)`, `MEDDLING`, and `KERNEL`, its name for a dense layer's matrix."""
    return importlib.import_module(f"tests.contract.{request.param}")

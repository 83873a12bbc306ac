"""What a job has left in a module's `logdir`."""

import json

import pytest

import tb_layerview as lv


@pytest.fixture(scope="module")
def runs(logdir):
    return lv.read_runs(logdir)


@pytest.fixture(scope="module")
def said(logdir):
    """Each worker's warnings, and the steps that it noted."""
    return [json.loads((logdir / f"said-{rank}.json").read_text()) for rank in range(2)]

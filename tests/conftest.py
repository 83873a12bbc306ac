"""Keeps the garbage collector from doing the same work again for each test."""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' imports make millions of objects, which live as long as the process."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logfinish():
    """Hides what has outlived a test from later collections. Every `Trainer.train` asks for one."""
    gc.collect()
    gc.freeze()

"""Keeps the garbage collector and XLA from doing the same work again for each test."""

import gc
import os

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


@pytest.fixture(scope="session", autouse=True)
def compiled_programs(tmp_path_factory):
    """Many tests fit the same model. JAX traces each anew, and XLA compiles each distinct program once."""
    if os.environ.get("KERAS_BACKEND") == "jax":
        import jax

        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)

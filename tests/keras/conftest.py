import os

FASTEST_BACKEND = "torch"
"""It traces and compiles nothing, so its job is the shortest of the three."""


def pytest_collection_modifyitems(config, items):
    """Leaves the `any_backend` tests to one backend, but for those that are asked for by name."""
    if os.environ.get("KERAS_BACKEND", FASTEST_BACKEND) == FASTEST_BACKEND:
        return
    named = {argument.partition("::")[2].partition("[")[0] for argument in config.args}
    left = [x for x in items if x.get_closest_marker("any_backend") and x.originalname not in named]
    config.hook.pytest_deselected(items=left)
    items[:] = [x for x in items if x not in left]

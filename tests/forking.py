"""Real processes that start in milliseconds, forked from a parent that has done the imports."""

import contextlib
import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "tb_layerview._recorder.recorder", "tb_layerview._runs.reading", "numpy.random"]
)


@contextlib.contextmanager
def started(function, *arguments):
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(function, *arguments):
    """Fails if the function raises, or has not returned in two minutes."""
    with started(function, *arguments) as process:
        process.join(120)
        assert process.exitcode == 0

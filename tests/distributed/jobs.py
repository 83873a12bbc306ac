"""Starts the workers of a job as real processes on loopback, and compares runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torch_job(size, **more):
    """The environment of each of its workers."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **more}
    job |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(size))
    job["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [{**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def launch(script, directory, environments):
    """Runs a module of this package once for each environment, all at once; returns their outputs."""
    command = [sys.executable, "-m", f"{__package__}.{script}", str(directory)]
    logs = [directory / f"{script}-{i}.txt" for i in range(len(environments))]
    workers = []
    try:
        for log, environment in zip(logs, environments, strict=True):
            with log.open("w") as output:
                env = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
                root = Path(__file__).parents[2]
                workers.append(subprocess.Popen(command, stdout=output, stderr=output, env=env, cwd=root))
        for worker, log in zip(workers, logs, strict=True):
            assert worker.wait(400) == 0, log.read_text()[-4000:]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [log.read_text() for log in logs]


def assert_same_tensors(run, alone, kinds=("weights", "gradients", "updates"), but=()):
    """`run` has what `alone`, one process on the same global batches, has at the same steps."""
    for kind in kinds:
        assert run.histogram_paths(kind=kind) == alone.histogram_paths(kind=kind) != []
        for path in set(alone.histogram_paths(kind=kind)).difference(but):
            found, expected = run.histograms(path, kind=kind), alone.histograms(path, kind=kind)
            same = np.isin(expected.steps, found.steps)
            assert found.steps.tolist() == expected.steps[same].tolist()
            assert found.count.tolist() == expected.count[same].tolist()
            assert [found.bins(i)[1].sum() for i in range(len(found))] == found.count.tolist()
            for name in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(
                    getattr(found, name), getattr(expected, name)[same], 1e-3, 1e-5, err_msg=path
                )
            low, high = expected.quantiles([0.28, 0.32])[same].T
            slack, value = 0.005 * (found.max - found.min) + 1e-5, found.quantiles([0.3])[:, 0]
            assert ((low - slack <= value) & (value <= high + slack)).all(), path


def assert_same_scalar(run, alone, name, **where):
    found, expected = run.scalars(name, **where), alone.scalars(name, **where)
    assert found.steps.tolist() == expected.steps.tolist()
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-3)

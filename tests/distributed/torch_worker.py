"""One worker of a PyTorch job over gloo. It trains once for each case, into a directory of that name."""

import contextlib
import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tb_layerview as lv
from tb_layerview._session import worker_group

STEPS = 12
ROOT, RANK, SIZE = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def network():
    torch.manual_seed(0)
    # The rows do not divide evenly, and the last layer leaves one worker an empty shard.
    return nn.Sequential(nn.Linear(60, 45), nn.ReLU(), nn.Linear(45, 1))


def sharded(*shape):
    model, mesh = (
        network(),
        init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :]),
    )
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(name, model, frequency="auto", *, alone=False, records=True, fails=False, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    batches = torch.randn(STEPS, 8, 61, generator=torch.Generator().manual_seed(1))
    due = []
    with contextlib.ExitStack() as stack:
        if records:
            rec = stack.enter_context(lv.Recorder(ROOT / name, frequency, **options))
            lv.torch.watch(model, optimizer)
        for batch in batches:
            own = batch if alone else batch.chunk(SIZE)[RANK]
            loss = (model(own[:, 1:]) - own[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if records:
                rec.log_scalars({"loss": loss})
                due += [rec.step] * rec.due()
                time.sleep(0.004 * RANK)
        if fails:
            raise ZeroDivisionError
    return due


def stop_together(name):
    """Only the first worker's loss is NaN. Returns the step at which this one stops."""
    with lv.Recorder(ROOT / name, stop_on="error") as rec:
        for step in range(1, STEPS + 1):
            time.sleep(0.004 * (1 - RANK))
            rec.step = step
            rec.log_scalars({"loss": float("nan") if (step, RANK) == (5, 0) else 1.0})
            if rec.should_stop:
                break
    return step


def never(*arguments, **options):
    raise AssertionError("a tensor was gathered")


def main():
    said = {}

    @contextlib.contextmanager
    def case(name):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", lv.LayerViewWarning)
            yield name
        said[name] = [str(each.message) for each in caught if each.category is lv.LayerViewWarning]
        dist.barrier()

    if RANK == 0:
        train("alone", network(), "1 step", alone=True)
    with case("early"), lv.Recorder(ROOT / f"early {RANK}", "1 step"):
        dist.init_process_group("gloo")
        lv.torch.watch(model := sharded(SIZE), optimizer := torch.optim.SGD(model.parameters(), 0.05))
        model(torch.ones(60)).sum().backward()
        optimizer.step()
    DTensor.full_tensor = never
    # By its own clock and budget, each worker would choose other steps.
    uneven = {"overhead": 1e-6 if RANK else 1}
    with case("ddp") as name:
        said["ddp due"] = train(name, nn.parallel.DistributedDataParallel(network()), **uneven)
    with case("fsdp") as name:
        said["fsdp due"] = train(name, sharded(SIZE), f"{1000 if RANK else 1e-3} seconds")
    with case("copies") as name:
        train(name, sharded(SIZE, 1), "4 steps")
    with case("stages") as name:
        mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("stages", "shards"))["shards"]
        train(name, fully_shard(nn.Linear(60, 1) if RANK else network(), mesh=mesh), "4 steps")
    with case("resumed") as name:
        train(name, sharded(SIZE), "4 steps")
        # Only the first worker sees the log, as on a cluster with no shared disk.
        said["resumed due"] = train(name + "-elsewhere" * RANK, sharded(SIZE), "4 steps", resume="always")
    with case("unwrapped") as name:
        train(name, network(), "4 steps")
    with case("stopped") as name:
        said["stopped at"] = stop_together(name)
    with case("failing") as name, contextlib.suppress(ZeroDivisionError):
        train(name, sharded(SIZE), "5 steps", fails=RANK == 1)
    worker_group.PATIENCE = 0.5
    with case("ddp, chief only") as name:
        train(name, nn.parallel.DistributedDataParallel(network()), records=RANK == 0)
    with case("fsdp, chief only") as name:
        train(name, sharded(SIZE), records=RANK == 0)
    (ROOT / f"said-{RANK}.json").write_text(json.dumps(said))
    dist.destroy_process_group()


main()

"""What `watch` adds to a sharded Optax step, by counts: `python -m benchmarks.sharded_optax`.

A stack of square layers is sharded by rows over virtual CPU devices, and trained with Adam.
"""

import contextlib
import math
import os
import re
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tb_layerview as lv

CASES = [(16, 512, 8, True), (16, 1024, 8, True), (16, 1024, 8, False), (16, 512, 2048, False)]
"""Layers, width, batch, and whether the gradients are clipped by their global norm."""
_COLLECTIVE = re.compile(r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(")


class Counts(NamedTuple):
    """Bytes for one device. Those between devices are the results of the compiled collectives."""

    temporaries: int
    plain_to_host: int
    snapshot_to_host: int
    plain_between: int
    snapshot_between: int
    """Beyond a plain step's."""
    shardings: list


@contextlib.contextmanager
def counting_host_calls(sizes):
    """Of what is traced meanwhile: the bytes of each call's operands, whenever it runs."""
    real = jax.pure_callback

    def counted(host, *arguments, **options):
        def call(*operands):
            sizes.append(sum(x.nbytes for x in jax.tree.leaves(operands)))
            return host(*operands)

        return real(call, *arguments, **options)

    with mock.patch.object(jax, "pure_callback", counted):
        yield


def between_devices(text, tensors):
    """In the entry computation, and in the branches of a snapshot that reduces so many tensors.

    A turn of a loop takes one way through each switch, and is counted as the costliest.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def own(name):
        shapes = re.findall(r"(\d+)\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(bodies[name])))
        return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in shapes)

    def whole(name):
        total = own(name)
        for line in bodies[name].splitlines():
            called = [each for each in re.findall(r"%([\w.\-]+)", line.partition(" = ")[2]) if each in bodies]
            if " conditional(" in line:
                total += max(whole(each) for each in called)
            elif " while(" in line:
                loops.append(sum(whole(each) for each in called))
        return total

    entry, loops = re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1], []
    once = whole(entry) - own(entry)
    return own(entry), once + tensors * max(loops, default=0)


def measure(devices, layers, width, batch, *, clipped, watched):
    mesh = Mesh(np.array(jax.devices()[:devices]), ["devices"])
    optimizer = optax.chain(*[optax.clip_by_global_norm(1.0)] * clipped, optax.adam(1e-3))
    optimizer = lv.optax.watch(optimizer) if watched else optimizer

    def placed(x):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["devices"] * bool(x.ndim))))

    def loss(params, x):
        for layer in params:
            x = jnp.tanh(x @ layer["kernel"])
        return jnp.mean(x**2)

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    random, sizes, to_host = np.random.default_rng(0), [], []
    params = [{"kernel": random.standard_normal((width, width), "f") / width**0.5} for _ in range(layers)]
    carry = jax.tree.map(placed, (params, optimizer.init(params)))
    x = jax.device_put(random.standard_normal((batch, width), "f"), NamedSharding(mesh, PartitionSpec()))
    with counting_host_calls(sizes):
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, x).compile()
    with tempfile.TemporaryDirectory() as log_dir, lv.Recorder(log_dir, "3 steps"):
        for _ in range(3 * watched):
            carry = jax.block_until_ready(compiled(*carry, x))
            to_host.append(sum(sizes))
            sizes.clear()
    return Counts(
        compiled.memory_analysis().temp_size_in_bytes,
        *(to_host[1:] or (0, 0)),
        *between_devices(compiled.as_text(), 3 * layers),
        jax.tree.leaves(compiled.output_shardings),
    )


def main():
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
    jax.config.update("jax_platforms", "cpu")
    print(
        "| Layers × width, batch | Clipped | Devices | A device's weights | Temporaries | Watched | Ratio "
        "| To the host: plain step | Snapshot | Between devices: plain step | Snapshot |"
    )
    print("|---" * 11 + "|")
    for layers, width, batch, clipped in CASES:
        for devices in (2, 8):
            twin, own = (
                measure(devices, layers, width, batch, clipped=clipped, watched=w) for w in (False, True)
            )
            megabytes = (layers * width**2 * 4 / devices, twin.temporaries, own.temporaries)
            cells = [f"{layers} × {width:,}, {batch:,}", "yes" if clipped else "no", devices]
            cells += [*(f"{x / 1e6:.2f} MB" for x in megabytes), f"{own.temporaries / twin.temporaries:.2f}"]
            added = own.plain_between - twin.plain_between
            cells += [
                f"{x:,} B" for x in (own.plain_to_host, own.snapshot_to_host, added, own.snapshot_between)
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

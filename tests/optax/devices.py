"""Trains on two devices, which JAX must be given before it starts."""

import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

import tb_layerview as lv
from tests.optax.jobs import X, assert_snapshot, by_path, initial, loss_of, train

warnings.simplefilter("error", lv.LayerViewWarning)
optimizer = lv.optax.watch(optax.sgd(0.1))
expected = train(optax.sgd(0.1))


def step(carry, x):
    params, state = carry
    loss, gradients = jax.value_and_grad(lambda p: jax.lax.pmean(loss_of(p, x), "batch"))(params)
    updates, state = optimizer.update(jax.lax.pmean(gradients, "batch"), state, params)
    lv.log_scalars({"loss": loss})
    jax.lax.cond(
        lv.due(), lambda: lv.log_tensors({"x": jax.lax.pmean(x, "batch")}, kind="activations"), lambda: None
    )
    return optax.apply_updates(params, updates), state


start, whole = (initial(), optimizer.init(initial())), PartitionSpec()
mesh = Mesh(np.array(jax.devices()), ["batch"])
sharded = jax.shard_map(step, mesh=mesh, in_specs=(whole, PartitionSpec("batch")), out_specs=whole)
for function, carry, batches in [
    (jax.jit(sharded), start, X),
    (jax.pmap(step, "batch"), jax.tree.map(lambda x: jnp.stack([x, x]), start), X.reshape(-1, 2, 4, 4)),
]:
    with tempfile.TemporaryDirectory() as log_dir:
        with lv.Recorder(log_dir, "4 steps"):
            for x in batches:
                carry = function(carry, x)
        run = lv.read_run(log_dir)
        assert run.scalars("loss").steps.tolist() == list(range(1, 13))
        assert run.histograms("x", kind="activations").steps.tolist() == [4, 8, 12]
        np.testing.assert_allclose(run.scalars("loss").values, [each[1] for each in expected], 1e-3)
        assert_snapshot(run, "weights", 12, by_path(expected[-1][0]))

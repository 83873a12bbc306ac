"""The trees of Flax and Equinox read as models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import tb_layerview as lv
from tb_layerview.optax import watch
from tests.optax.jobs import Network, X, assert_snapshot, by_path, initial, loss_of, norm_of

pytestmark = pytest.mark.slow

ORDER = ["stem", "LayerNorm_0", "Dense_0", "head"]


def layers_in(log_dir):
    return [layer.path for layer in lv.read_run(log_dir).layers]


@pytest.mark.parametrize("sort", [False, True], ids=["as built", "sorted by jit"])
def test_a_train_state_has_its_layers_in_the_order_of_the_model(tmp_path, sort):
    params = (jax.jit(initial) if sort else initial)()["params"]
    state = TrainState.create(apply_fn=None, params=params, tx=watch(optax.adam(0.01)))
    step = jax.jit(lambda s, x: s.apply_gradients(grads=jax.grad(loss_of)({"params": s.params}, x)["params"]))
    with lv.Recorder(tmp_path, "3 steps"):
        for x in X[:3]:
            state = step(state, x)
    assert layers_in(tmp_path) == ORDER
    assert_snapshot(lv.read_run(tmp_path), "weights", 3, by_path({"params": state.params}))


class Blocks(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Linear(4, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.stem(x)))))


def test_nnx(tmp_path):
    @nnx.jit
    def step(model, optimizer, x):
        gradients = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, gradients)
        return gradients

    model = Blocks(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, watch(optax.adam(0.01)), wrt=nnx.Param)
    with lv.Recorder(tmp_path, "3 steps"):
        for x in X[:3]:
            gradients = step(model, optimizer, x)
    run = lv.read_run(tmp_path)
    assert layers_in(tmp_path) == ["stem", "norm", "head"]
    assert_snapshot(run, "weights", 3, by_path({"params": nnx.to_pure_dict(nnx.state(model, nnx.Param))}))
    assert_snapshot(run, "gradients", 3, by_path({"params": nnx.to_pure_dict(gradients)}))


@pytest.mark.parametrize("filtered", [True, False])
def test_equinox(tmp_path, filtered):
    model, optimizer = eqx.nn.MLP(4, 1, 8, 11, key=jax.random.key(0)), watch(optax.adam(0.01))

    @eqx.filter_jit(donate="all")
    def step(model, state, x):
        gradients = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        updates, state = optimizer.update(
            gradients, state, eqx.filter(model, eqx.is_array) if filtered else model
        )
        return eqx.apply_updates(model, updates), state, gradients

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    with lv.Recorder(tmp_path, "3 steps"):
        for x in X[:3]:
            model, state, gradients = step(model, state, x)
    run = lv.read_run(tmp_path)
    assert layers_in(tmp_path) == ["layers", *(f"layers/{i}" for i in range(12))]
    for kind, tree in {"weights": model, "gradients": gradients}.items():
        expected = {
            f"layers/{i}/{n}": getattr(x, n) for i, x in enumerate(tree.layers) for n in ("weight", "bias")
        }
        assert_snapshot(run, kind, 3, expected)


def test_captured_intermediates_stand_at_their_layers(tmp_path):
    params = initial()
    _, captured = Network().apply(params, X[0], capture_intermediates=True)
    with lv.Recorder(tmp_path):
        lv.log_tensors(params)
        lv.log_tensors(captured, kind="activations")
    run = lv.read_run(tmp_path)
    assert layers_in(tmp_path)[:4] == ORDER
    assert run.histogram_paths(kind="activations") == [*ORDER, "output"]
    stem = captured["intermediates"]["stem"]["__call__"][0]
    assert run.histograms("stem", kind="activations").l2 == pytest.approx([norm_of(stem)], 1e-5)


def test_moving_statistics_join_their_layer(tmp_path):
    variables = nn.Sequential([nn.Dense(3), nn.BatchNorm(False)]).init(jax.random.key(0), X[0])
    with lv.Recorder(tmp_path):
        lv.log_tensors(variables)
    run = lv.read_run(tmp_path)
    assert layers_in(tmp_path) == ["layers_0", "layers_1"]
    assert run.histograms("layers_1/var").mean == [1]


def test_gradients_that_a_map_has_made_tell_no_order(tmp_path):
    optimizer, params = watch(optax.sgd(0.1)), {f"block_{i}": {"w": jnp.ones(2)} for i in (1, 10, 2)}
    update = jax.jit(lambda p: optimizer.update(jax.tree.map(jnp.sin, p), optimizer.init(p), p))
    with lv.Recorder(tmp_path):
        update(params)
    assert layers_in(tmp_path) == ["block_1", "block_2", "block_10"]

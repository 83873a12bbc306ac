import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.core import freeze
from flax.training.train_state import TrainState

import tb_layerview as lv
from tb_layerview._measuring.trees import flatten

pytestmark = pytest.mark.slow
X = np.ones((2, 3))


class Pair(NamedTuple):
    kernel: object
    bias: object


@dataclasses.dataclass
class Block:
    name: str
    width: int
    parts: list


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(2, 3, rngs=rngs)])
        self.drop = nnx.Dropout(0.5, rngs=rngs)


def linen_variables(**options):
    return linen.Sequential([linen.Dense(3, **options)]).init(jax.random.key(0), jnp.ones((1, 2)))


def equinox_mlp():
    return eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))


DENSE = {"layers_0/kernel", "layers_0/bias"}
EQUINOX = {f"layers/{i}/{name}" for i in (0, 1) for name in ("weight", "bias")}
TREES = {
    "nested": (lambda: {"a": [X, {"b": X, 3: None}], ("c", "d"): X}, {"a/0", "a/1/b", "c/d"}),
    "collision": (lambda: {"a/b": X, "a": {"b": X}}, {"a/b", "a/b (2)"}),
    "numbers": (lambda: {"a": [[1, 2], [3, 4]], "b": 0.5}, {"a", "b"}),
    "dataclass": (lambda: Block("b", 3, [Pair(X, X)]), {"parts/0/kernel", "parts/0/bias"}),
    "registered": (lambda: {"u": Unnamed(X, X)}, {"u/0", "u/1"}),
    "linen": (lambda: freeze(linen_variables()), DENSE),
    "linen boxes": (
        lambda: linen_variables(kernel_init=linen.with_partitioning(linen.initializers.ones, ("x", "y"))),
        DENSE,
    ),
    "train state": (
        lambda: TrainState.create(apply_fn=None, params=linen_variables()["params"], tx=optax.sgd(0.1)),
        DENSE,
    ),
    "nnx module": (Net, {"layers/0/kernel", "layers/0/bias"}),
    "nnx state": (lambda: nnx.state(Net()), {"layers/0/kernel", "layers/0/bias"}),
    "equinox": (equinox_mlp, EQUINOX),
    "equinox gradients": (lambda: eqx.filter_grad(lambda m: m(jnp.ones(2)).sum())(equinox_mlp()), EQUINOX),
    "state_dict": (lambda: torch.nn.Linear(2, 3).state_dict(), {"weight", "bias"}),
}


@pytest.mark.parametrize("name", TREES)
def test_a_tree_becomes_paths_in_a_run(tmp_path, name):
    make, expected = TREES[name]
    with lv.Recorder(tmp_path) as rec:
        rec.log_tensors(make())
    assert set(lv.read_run(tmp_path).histogram_paths()) == expected


@pytest.mark.parametrize("make", [equinox_mlp, Net])
def test_a_traced_module_has_the_paths_of_an_eager_one(tmp_path, make):
    jit = nnx.jit if make is Net else eqx.filter_jit
    with lv.Recorder(tmp_path):
        jit(lambda model: lv.log_tensors(model, step=1))(make())
    assert set(lv.read_run(tmp_path).histogram_paths()) == set(flatten(make()))


@pytest.mark.parametrize("wrong", ["text", object(), np.array(["a"]), np.ones(2, complex), {1.0}])
def test_a_wrong_entry_is_named(wrong):
    with pytest.raises(lv.LayerViewError, match="'block/wrong'"):
        flatten({"block": {"fine": X, "wrong": wrong}})


def test_a_bare_tensor_and_a_cycle_are_refused():
    cycle = {}
    cycle["again"] = cycle
    with pytest.raises(lv.LayerViewError, match="need names"):
        flatten(X)
    with pytest.raises(lv.LayerViewError, match="nests deeper"):
        flatten(cycle)

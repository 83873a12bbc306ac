"""The mesh of a function that JAX is tracing: its axes, and how to run something on each of its devices."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def mesh_of(tree: Any) -> Any:
    """An abstract one. It is empty on one device, and where only the arguments of `jit` name it."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def named_axes() -> tuple[Any, ...]:
    """Those along which the function has copies, under `pmap`, `shard_map` or a named `vmap`."""
    name = "unsafe_get_axis_names_DO_NOT_USE"
    return tuple((getattr(jax.extend.core, name, None) or getattr(jax.core, name))())


def copy_number(axes: tuple[Any, ...]) -> Any:
    """Zero in the first copy."""
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def varying(value: Any) -> frozenset[Any]:
    """The manual axes along which it may differ, as far as `shard_map` checks that."""
    aval = jax.typeof(value)
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def is_checked(axis: Any) -> bool:
    """Whether `varying` knows of this axis."""
    return axis in varying(jax.lax.axis_index(axis))


def is_nested_too_deep() -> bool:
    """Before JAX 0.10, a host call inside two `shard_map`s cannot be lowered."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return jax.__version_info__ < (0, 10) and list(names).count("_shard_map_staging") > 1


def automatic(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, with shardings left to the compiler on any mesh. The results are replicated."""
    mesh = mesh_of(operands)
    if not mesh.explicit_axes:
        return function(*operands)
    home = jax.sharding
    home = home if hasattr(home, "auto_axes") else importlib.import_module("jax.experimental.shard")
    whole = NamedSharding(mesh, PartitionSpec())
    return home.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(*operands)


def agreed(function: Callable[..., Any], copy: Any, *operands: Any, processes_of: Any = None) -> Any:
    """The largest of `function(copy, replica, *operands)` over the devices, which may then call the host.

    Left to the compiler, a host call runs in one process alone, and cannot be where some axes are manual.
    There, and to reach all `processes_of` a mesh, the other axes are made manual too. `replica` is the place
    along them.
    """
    axes, mesh = named_axes(), jax.sharding.get_abstract_mesh()
    reaches_out = processes_of is not None and jax.process_count() > 1
    mesh = processes_of if mesh.empty and reaches_out else mesh
    free = tuple(
        a for a in mesh.axis_names if a not in mesh.manual_axes and (mesh.manual_axes or reaches_out)
    )

    def on_device(copy: Any, *own: Any) -> Any:
        return _largest(function(copy, copy_number(free), *own), free)

    def on_each(*own: Any) -> Any:
        now, whole = jax.sharding.get_abstract_mesh(), PartitionSpec()
        # It names the manual axes too: before JAX 0.10, a host call knows only those of the innermost.
        options = {"in_specs": whole, "out_specs": whole, "check_vma": False}
        return jax.jit(jax.shard_map(on_device, mesh=mesh if now.empty else now, **options))(*own)

    return _largest(automatic(on_each, copy, *operands) if free else on_device(copy, *operands), axes)


def _largest(value: Any, axes: tuple[Any, ...]) -> Any:
    return jax.lax.pmax(value, axes) if axes and value is not None else value

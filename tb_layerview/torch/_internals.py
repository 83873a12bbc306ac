"""Every private name of PyTorch that is used. tests/torch/test_internals.py notices a change."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo.eval_frame

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


class Hook:
    """A module hook that copies and pickles of the module leave out."""

    def __deepcopy__(self, memo: object) -> Hook:
        return self  # Only a module with a __deepcopy__ of its own gets here.


def hide_hooks(module: Any) -> None:
    """Brings `module` in line with whether it has any `Hook`."""
    if _hook_keys(module):
        # Python looks this up on the instance.
        vars(module)["__getstate__"] = functools.partial(_state_without_hooks, module)
    else:
        vars(module).pop("__getstate__", None)


def _hook_keys(module: Any) -> set[int]:
    return {key for table in _HOOK_TABLES for key, h in getattr(module, table).items() if isinstance(h, Hook)}


def _state_without_hooks(module: Any) -> Any:
    cls: Any = type(module)
    state, keys = cls.__getstate__(module), _hook_keys(module)
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name != "__getstate__"}
    for table in (*_HOOK_TABLES, "_forward_hooks_always_called"):
        if table in state:
            state[table] = type(state[table])((k, v) for k, v in state[table].items() if k not in keys)
    return state


def uncompiled(module: Any) -> Any:
    """The module that torch.compile wraps; any other as it is."""
    while isinstance(module, torch._dynamo.eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def members(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, saved buffers and children. The public lists drop repeats."""
    transient = getattr(module, "_non_persistent_buffers_set", ())
    tables = (module._parameters, module._buffers, module._modules)
    parameters, buffers, children = ({k: v for k, v in t.items() if v is not None} for t in tables)
    return parameters, {name: value for name, value in buffers.items() if name not in transient}, children


def compile_only_inline(function: Callable[..., Any]) -> None:
    """torch.compile still traces `function` as part of a caller, but makes no graph of it alone."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


backward_pass: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that is running on this thread, or -1."""

is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether torch.func's vmap or grad is running, whose tensors cannot be read."""


def norms(tensors: Sequence[Any]) -> list[Any]:
    """The L2 norm of each tensor, in few kernels."""
    return list(torch._foreach_norm(tensors))

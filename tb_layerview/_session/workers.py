"""Finds the distributed job that this process is part of, and the store that its workers share.

The frameworks keep those stores private, so every such name that is used is in this file.
"""

from __future__ import annotations

import base64
import json
import os
import sys
from dataclasses import dataclass
from typing import Any, Protocol


class Store(Protocol):
    """No call waits for another worker."""

    errors: tuple[type[Exception], ...]
    """What a call raises once the store is gone."""

    def put(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    store: Store


def job() -> Job | None:
    """None for a process on its own. Looks only at frameworks that are already running."""
    found = _torch_job() or _jax_job() or _tensorflow_job()
    return found if found and found.size > 1 else None


def is_chief() -> bool:
    """Whether this process writes the log."""
    found = job()
    return found is None or found.rank == 0


def _torch_job() -> Job | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return Job(distributed.get_rank(), distributed.get_world_size(), _TorchStore(distributed))


class _TorchStore:
    def __init__(self, distributed: Any) -> None:
        self.errors: tuple[type[Exception], ...] = (RuntimeError,)
        self._store = distributed.distributed_c10d._get_default_store()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


def _jax_job() -> Job | None:
    state: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if getattr(state, "client", None) is None:
        return None
    return Job(state.process_id, state.num_processes, _JaxStore(state.client))


class _JaxStore:
    def __init__(self, client: Any) -> None:
        self.errors: tuple[type[Exception], ...] = (RuntimeError,)
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


def _tensorflow_job() -> Job | None:
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager and eager.context_safe()
    # MultiWorkerMirroredStrategy names a leader. TF_CONFIG alone does not make a job.
    if not context or not getattr(context, "_collective_leader", None) or not context.coordination_service:
        return None
    config = json.loads(os.environ.get("TF_CONFIG", "{}"))
    cluster, task = config.get("cluster", {}), config.get("task", {})
    tasks = [(kind, i) for kind in ("chief", "worker") for i in range(len(cluster.get(kind, ())))]
    own = (task.get("type"), int(task.get("index", 0)))
    return Job(tasks.index(own), len(tasks), _TensorFlowStore(context)) if own in tasks else None


class _TensorFlowStore:
    """It holds text, and neither overwrites nor looks without waiting."""

    def __init__(self, context: Any) -> None:
        self.errors: tuple[type[Exception], ...] = (sys.modules["tensorflow"].errors.OpError,)
        self._context = context

    def put(self, key: str, value: bytes) -> None:
        self.delete(key)
        self._context.set_config_key_value(key, base64.b64encode(value).decode())

    def get(self, key: str) -> bytes | None:
        try:
            return base64.b64decode(self._context.get_config_key_value(key, 100))
        except sys.modules["tensorflow"].errors.DeadlineExceededError:
            return None

    def delete(self, key: str) -> None:
        self._context.delete_config_key_value(key)

"""Draw records: blocks of any number of parameters and statistics. And their diagnostics."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tb_layerview._core import limits
from tb_layerview._core.draws import Bfmi, Convergence, Diagnosis, DrawKey, Draws
from tb_layerview._events import payload

_DTYPES = ("bool", "int64", "float32", "float64")


def encode(blocks: Mapping[DrawKey, Draws]) -> bytes:
    entries, arrays = [], {}
    for i, (key, block) in enumerate(blocks.items()):
        entries.append([*key, block.shape, block.values.dtype.name, int(block.steps[0])])
        arrays[f"steps{i}"] = np.diff(block.steps, prepend=block.steps[0])
        arrays[f"warmup{i}"] = block.warmup.astype(np.uint8)
        arrays[f"elements{i}"] = np.diff(block.elements, prepend=0)
        arrays[f"values{i}"] = block.values
    floats = sum(block.values.nbytes for block in blocks.values() if block.values.dtype.kind == "f")
    return payload.pack(
        {"draws": entries}, arrays, noise=floats > 0.8 * sum(a.nbytes for a in arrays.values())
    )


def decode(data: bytes) -> dict[DrawKey, Draws]:
    record = payload.unpack(data)
    with payload.decoding():
        blocks = {}
        for i, (name, is_stat, shape, dtype, first) in enumerate(record.header["draws"]):
            limits.check_name(name, "name")
            payload.require(type(is_stat) is bool and dtype in _DTYPES and type(first) is int)
            payload.require(len(shape) <= 32 and all(type(n) is int and n > 0 for n in shape))
            steps = np.cumsum(payload.integers(record, f"steps{i}")) + np.int64(first)
            block = Draws(
                steps,
                payload.integers(record, f"warmup{i}", len(steps)) != 0,
                record.arrays[f"values{i}"].astype(dtype, copy=False),
                tuple(shape),
                np.cumsum(payload.integers(record, f"elements{i}")),
            )
            payload.require(block.values.size and block.values.shape[1:] == (len(steps), len(block.elements)))
            payload.require(_ascend(steps, 1, limits.MAX_STEP) and block.size <= limits.MAX_STEP)
            payload.require(_ascend(block.elements, 0, block.size - 1))
            blocks[DrawKey(name, is_stat)] = block
        return blocks


def _ascend(values: np.typing.NDArray[np.int64], low: int, high: int) -> bool:
    return bool(low <= values[0] and values[-1] <= high and np.all(values[1:] > values[:-1]))


def encode_diagnoses(diagnoses: list[Diagnosis]) -> bytes:
    return payload.pack(
        {
            "convergence": [payload.to_json(d) for d in diagnoses if isinstance(d, Convergence)],
            "bfmi": [payload.to_json(d) for d in diagnoses if isinstance(d, Bfmi)],
        }
    )


def decode_diagnoses(data: bytes) -> list[Diagnosis]:
    header = payload.unpack(data).header
    with payload.decoding():
        found = [payload.from_json(Convergence, entry) for entry in header["convergence"]]
        payload.require(all(len(d.worst) == 3 and min(d.worst) >= 0 for d in found))
        return [*found, *(payload.from_json(Bfmi, entry) for entry in header["bfmi"])]

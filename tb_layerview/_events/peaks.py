"""Peak records: the largest gradient norm of each layer in some windows of steps."""

from __future__ import annotations

import numpy as np

from tb_layerview._core.limits import MAX_STEP
from tb_layerview._core.peaks import Peaks
from tb_layerview._events import payload


def encode(peaks: Peaks) -> bytes:
    arrays = {
        "scopes": np.diff(peaks.scopes, prepend=0),
        "steps": np.diff(peaks.steps, prepend=peaks.steps[0]),
        "times": peaks.wall_times,
        "values": peaks.values,
        "offsets": peaks.offsets,
    }
    return payload.pack({"step": int(peaks.steps[0])}, arrays)


def decode(data: bytes) -> Peaks:
    record = payload.unpack(data)
    with payload.decoding():
        scopes = np.cumsum(payload.integers(record, "scopes"))
        steps = np.cumsum(payload.integers(record, "steps")) + np.int64(record.header["step"])
        values, offsets = record.arrays["values"], record.arrays["offsets"]
        payload.require(values.size and values.shape == offsets.shape == (len(steps), len(scopes)))
        payload.require(values.dtype == np.float32 and offsets.dtype == np.uint8)
        payload.require(steps.min() >= 0 and steps.max() <= MAX_STEP)
        return Peaks(scopes, steps, payload.floats(record, "times", len(steps)), values, offsets)

"""From tensors to histograms, on the caller's thread and where the tensors live."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tb_layerview._arrays import units
from tb_layerview._arrays.dispatch import adapter_of, pieces_of, unwrap
from tb_layerview._core.histogram import Histogram, histogram_of
from tb_layerview._record import drift


def tensor(value: Any) -> Histogram:
    return histogram_of(pieces_of(unwrap(value)))


def weight(value: Any, path: str, origins: drift.Origins) -> Histogram:
    pieces = pieces_of(unwrap(value))
    histogram = histogram_of(pieces)
    distance = origins.distance(path, drift.sample(pieces), histogram.statistics.size)
    return with_statistics(histogram, drift=distance)


def difference(after: Any, before: Any) -> Histogram:
    """Of `after - before`, which is taken where the tensors live."""
    with np.errstate(all="ignore"):
        return tensor(adapter_of(after).native(after) - adapter_of(before).native(before))


def activation(
    outputs: Sequence[Any], function: str | None = None, axis: int = -1, masks: Sequence[Any] | None = None
) -> Histogram:
    """One histogram for all of a layer's calls in a batch, without the masked positions."""
    kept = [_unmasked(x, mask) for x, mask in zip(outputs, masks or [None] * len(outputs), strict=True)]
    return with_statistics(histogram_of(pieces_of(*kept)), **units.judge(kept, function, axis)._asdict())


def with_statistics(histogram: Histogram, **extra: Any) -> Histogram:
    return replace(histogram, statistics=histogram.statistics._replace(**extra))


def _unmasked(output: Any, mask: Any) -> Any:
    if mask is None or not len(mask.shape) or tuple(output.shape[: len(mask.shape)]) != tuple(mask.shape):
        return output
    return adapter_of(output).native(output)[adapter_of(mask).native(mask)]

"""Measures a frozen weight once. A checksum shows that it is unchanged, as an averaged teacher's is not."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from tb_layerview._core.histogram import Histogram
from tb_layerview._measuring.dispatch import adapter_of, is_spread


class Frozen:
    def __init__(self) -> None:
        self._checksums: dict[str, Hashable] = {}
        self._histograms: dict[str, Histogram] = {}

    def unchanged(self, values: Mapping[str, Any]) -> dict[str, Histogram]:
        """The histograms of those that are as they were when `remember` was told of them."""
        before, self._checksums = self._checksums, {}
        # Workers that share a tensor must all measure it, or none.
        local = {path: value for path, value in values.items() if not is_spread(value)}
        for adapter in dict.fromkeys(map(adapter_of, local.values())):
            own = {path: value for path, value in local.items() if adapter_of(value) is adapter}
            self._checksums.update(zip(own, adapter.checksums(list(own.values())), strict=True))
        same = (path for path, checksum in self._checksums.items() if before.get(path) == checksum)
        self._histograms = {path: self._histograms[path] for path in same if path in self._histograms}
        return dict(self._histograms)

    def remember(self, histograms: Mapping[str, Histogram]) -> None:
        self._histograms.update((path, histograms[path]) for path in self._checksums if path in histograms)

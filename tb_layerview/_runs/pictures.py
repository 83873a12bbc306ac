"""The pictures of a run's weights. They are stock image summaries, of which TensorBoard keeps a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

from tb_layerview._core import paths
from tb_layerview._events import images, metadata
from tb_layerview._runs.layout import Place
from tb_layerview._runs.stock.provider import ALL_POINTS, StockProvider


class StoredPicture(NamedTuple):
    step: int
    png: bytes
    limit: float | None


class Pictures:
    def __init__(self, source: StockProvider, place: Place, suffix: str) -> None:
        self._source = source
        self._parent = "" if place.log_dir == "." else place.log_dir
        self._suffix = suffix

    def paths(self, splits: list[str]) -> set[str]:
        listing = self._call(self._source.provider.list_blob_sequences, splits, None)
        found = ((tag, series) for tags in listing.values() for tag, series in tags.items())
        return {paths.parent(tag) for tag, series in found if series.description == images.LEGEND}

    def nearest(self, path: str, split: str, step: int) -> StoredPicture | None:
        """The last one up to `step`, or else the first."""
        method = self._source.provider.read_blob_sequences
        reply = self._call(method, [split], [images.weight_tag(path)], downsample=ALL_POINTS)
        # Where both directories have the tag, the usual one is a stock callback's.
        tags: dict[str, Any] = reply[max(reply, key=len)] if reply else {}
        points = [p for data in tags.values() for p in data if len(p.values) > images.FIRST_IMAGE]
        if not points:
            return None
        point = min(points, key=lambda p: (p.step > step, abs(p.step - step)))
        key = point.values[images.FIRST_IMAGE].blob_key
        png = bytes(self._source.provider.read_blob(self._source.context, blob_key=key))
        return StoredPicture(point.step, png, images.limit_of(png))

    def _call(self, method: Any, splits: list[str], tags: list[str] | None, **more: int) -> Any:
        names = [
            metadata.split_directory(s + side, self._suffix) for s in splits for side in ("", metadata.ASIDE)
        ]
        directories = [paths.join(self._parent, name) for name in names]
        return self._source.call(method, images.PLUGIN, directories, tags, **more)

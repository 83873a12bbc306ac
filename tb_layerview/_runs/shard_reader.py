"""A segment's bins and quantiles, decoded when they are asked for and kept within a bound."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core.distribution import Distribution
from tb_layerview._core.errors import FormatError
from tb_layerview._core.series import SeriesKey
from tb_layerview._core.table import Table
from tb_layerview._events import metadata, shards
from tb_layerview._runs.cache import Cache
from tb_layerview._runs.source import Source


class Reading(NamedTuple):
    """One state of a segment. `listing` is as `Source.tags` gives it; `numbers` are those of its series."""

    source: Source
    listing: Mapping[str, int]
    numbers: Mapping[SeriesKey, int]


class _Page(NamedTuple):
    """The records of one tag, by table, up to the one numbered `last`."""

    last: int
    records: dict[int, bytes]


class _Percentiles(NamedTuple):
    """Of one series, for each of `tables`. `grounds` are the percentiles and the stream's last record."""

    grounds: object
    tables: NDArray[np.int64]
    values: NDArray[np.float64]


class ShardReader:
    def __init__(self, directory: str, cache: Cache[Any]) -> None:
        self._directory = directory
        self._cache = cache
        self.lost: set[int] = set()
        """A hash of each record that was wanted and could not be decoded."""
        # Not in the cache, which would drop a long run's streams in turn, each before it is needed again.
        self._waiting: dict[int, _Percentiles] = {}

    def distributions(
        self, reading: Reading, rows: Mapping[SeriesKey, Table]
    ) -> dict[SeriesKey, list[Distribution | None]]:
        source, listing, numbers = reading
        by_stream = self._records(source, listing, {metadata.shard_stream(numbers[key]) for key in rows})
        result: dict[SeriesKey, list[Distribution | None]] = {}
        for key, table in rows.items():
            records = by_stream[metadata.shard_stream(numbers[key])]
            extremes = zip(table.origins.tolist(), table["min"].tolist(), table["max"].tolist(), strict=True)
            result[key] = [
                shard.distribution(numbers[key], low, high) if shard else None
                for origin, low, high in extremes
                for shard in [self._shard(records.get(origin))]
            ]
        return result

    def percentiles(
        self, reading: Reading, key: SeriesKey, rows: Table, percentiles: tuple[int, ...]
    ) -> NDArray[np.float64]:
        """They are worked out for all series of the stream, and each waits until it is asked for."""
        source, listing, numbers = reading
        stream = metadata.shard_stream(numbers[key])
        tags = {tag: last for tag, last in listing.items() if metadata.stream_of(tag) == stream}
        grounds = percentiles, max(tags.values(), default=-1)
        found = self._waiting.pop(numbers[key], None)
        if found is None or found.grounds != grounds:
            tables, values = _by_table(self._decoded(source, tags), np.array(percentiles) / 100)
            each = {
                number: _Percentiles(grounds, tables, values[:, number % metadata.SHARD_SIZE].copy())
                for number in numbers.values()
                if metadata.shard_stream(number) == stream
            }
            found = each.pop(numbers[key])
            self._waiting.update(each)
        at = found.tables.searchsorted(rows.origins)
        own = found.values[np.where(found.tables[at] == rows.origins, at, -1)]
        within: NDArray[np.float64] = np.maximum(np.minimum(own, rows["max"][:, None]), rows["min"][:, None])
        return within

    def _shard(self, record: bytes | None) -> shards.Shard | None:
        shard: shards.Shard | None = self._cache.get(record)
        if record is not None and shard is None:
            with self._decoding(record):
                shard = shards.decode(record)
                self._cache.put(record, shard, shard.nbytes + len(record))
        return shard

    def _records(
        self, source: Source, listing: Mapping[str, int], streams: set[str]
    ) -> dict[str, dict[int, bytes]]:
        listing = {tag: last for tag, last in listing.items() if metadata.stream_of(tag) in streams}
        pages = {tag: self._cache.get((self._directory, tag)) or _Page(-1, {}) for tag in listing}
        stale = {tag: page.last for tag, page in pages.items() if page.last < listing[tag]}
        for tag, records in (source.read(self._directory, stale) if stale else {}).items():
            known = dict(pages[tag].records)
            for _, data in records:
                with self._decoding(data):
                    known[shards.table_of(data)] = data
            pages[tag] = _Page(records[-1][0] if records else stale[tag], known)
            self._cache.put((self._directory, tag), pages[tag], sum(200 + len(r) for r in known.values()))
        by_stream: dict[str, dict[int, bytes]] = {stream: {} for stream in streams}
        for tag, page in pages.items():
            by_stream[metadata.stream_of(tag)].update(page.records)
        return by_stream

    def _decoded(self, source: Source, tags: Iterable[str]) -> Iterator[shards.Shard]:
        for tag in tags:
            for _, data in source.read(self._directory, {tag: -1}).get(tag, ()):
                with self._decoding(data):
                    yield shards.decode(data)

    @contextlib.contextmanager
    def _decoding(self, record: bytes) -> Iterator[None]:
        try:
            yield
        except FormatError:
            self.lost.add(hash(record))


def _by_table(
    found: Iterable[shards.Shard], levels: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Rising table numbers, and quantiles [table, series, level]. The last entry stands for any lost one."""
    blank = np.full((metadata.SHARD_SIZE, len(levels)), np.nan)
    by_table = {2**62: blank}
    for shard in (shard for shard in found if 0 <= shard.table < 2**62):
        own = by_table[shard.table] = blank.copy()
        places = np.fromiter(shard.rows, np.int64) % metadata.SHARD_SIZE
        own[places] = shard.inner_quantiles(levels)[list(shard.rows.values())]
    tables = sorted(by_table)
    return np.array(tables), np.stack([by_table[table] for table in tables])

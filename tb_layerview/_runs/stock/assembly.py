"""From the directories of a stock log to one part of a run, with notes on what it cannot show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tb_layerview._core import marks, paths, series
from tb_layerview._core.kinds import DATA, KINDS, TABLE, WEIGHTS
from tb_layerview._core.marks import Note
from tb_layerview._core.series import Series, SeriesKey
from tb_layerview._core.table import Table
from tb_layerview._core.tree import Node
from tb_layerview._runs.part import DistributionReader, Part
from tb_layerview._runs.stock import buckets, epochs, layers, scalar_names, tags
from tb_layerview._runs.stock.directory import Directory, Track
from tb_layerview._runs.stock.scalar_names import Scalar
from tb_layerview._runs.stock.tags import Member

_ESTIMATED = (
    "This is a stock log: its means, deviations, quantiles and norms are estimated from the bins of its "
    "histograms, and it does not count zeros or non-finite values."
)
_RUNNING = (
    "Keras's batch_* scalars are means since the epoch began, so they show as running values. A single "
    "batch's own value, and so a spike's height, is not in this log."
)
_SHARED = "Several weights share this tag, and only the one written last at each step is shown."
_UNORDERED = (
    "TensorBoard's loader hides the order in which histograms with one wall time were written, so those "
    "layers are sorted by name, which may not be their depth. read_run gives the order of writing."
)


class Origin(NamedTuple):
    """Where a series' histograms lie. A row's `origins` is the index of its point in the track."""

    directory: str
    tag: str
    track: Track


class Assembly:
    def __init__(
        self, directories: Mapping[str, Directory], members: Mapping[Member, Directory], *, ordered: bool
    ) -> None:
        """`directories` are by the name of their split; "" is the run's own directory.

        Their histograms are in the order of writing if `ordered`, and otherwise by name.
        """
        self._directories, self._members, self._ordered = directories, members, ordered
        self._keras = {name for name, d in directories.items() if tags.is_keras(name, d.scalars)}
        if self._keras:
            self._keras = {"train", "validation"}.intersection(directories)
        self._scalars = scalar_names.find(directories, members, self._keras)
        self.origins = dict(self._find_histograms())
        self._fits = self._join_fits()
        self._ends = self._find_ends()
        self._renumbered = {} if self._keras or self._ends else self._find_renumbered()
        self._scalars = scalar_names.distinct(
            [
                s._replace(key=s.key._replace(view="epoch")) if s.track in self._renumbered else s
                for s in self._scalars
            ]
        )

    def part(self, distributions: DistributionReader) -> Part:
        model = next((d.keras_model for d in self._directories.values() if d.keras_model), None)
        outline = layers.outline(model, [key.path for key in self.origins])
        scalars = {scalar.key: (self._series(scalar),) for scalar in self._scalars}
        tables = tuple(self._table(number, origin) for number, origin in enumerate(self.origins.values()))
        return Part(
            distributions,
            nodes=self._nodes(outline.nodes),
            marks=(*self._notes(outline.shared), *self._missing(), *self._epoch_marks()),
            scalars=scalars,
            series=dict(enumerate(self.origins)),
            tables=tables,
            nbytes=sum(500 + 24 * len(s) for (s,) in scalars.values())
            + sum(2000 + 72 * len(t) for t in tables),
            scalar_aliases={
                alias: s.key
                for s in self._scalars
                for alias in (s.key._replace(view=s.literal.view), s.literal)
            },
        )

    def steps_of(self, origin: Origin, steps: epochs.Steps) -> epochs.Steps:
        """Where steps as the log has them lie on the run's axis."""
        ends = self._ends if self._keras and tags.is_keras_weight(origin.tag) else None
        ends = ends or self._renumbered.get(origin.track)
        return ends.step_of(steps) if ends else steps

    def _find_histograms(self) -> Iterator[tuple[SeriesKey, Origin]]:
        taken: dict[tuple[str, str], set[str]] = {}
        for name, directory in self._directories.items():
            keys = {}
            # Which of two tags gets a path must not depend on the loader.
            for tag, key in tags.series_keys(sorted(directory.histograms), name or "train").items():
                known = taken.setdefault((key.split, key.kind), set())
                keys[tag] = key._replace(path=paths.unique(key.path, known))
                known.add(keys[tag].path)
            tracks = [(tag, track) for tag, track in directory.histograms.items() if len(track.steps)]
            if not self._ordered:
                tracks.sort(key=lambda pair: (pair[1].wall_times[0], paths.natural_key(pair[0])))
            yield from ((keys[tag], Origin(directory.path, tag, track)) for tag, track in tracks)

    def _nodes(self, declared: tuple[Node, ...]) -> tuple[Node, ...]:
        # Hooks write gradients from the last layer back, so the other kinds go first.
        keys = sorted(self.origins, key=lambda key: TABLE[key.kind].needs_optimizer)
        nodes = {path: Node(path) for path in layers.arrange(key.path for key in keys)}
        parents = set(map(paths.parent, nodes))
        for key in reversed(keys):
            if TABLE[key.kind].of_weights and key.path not in parents:
                size = self.origins[key].track.values[-1, 0]
                nodes[key.path] = Node(key.path, "weight", params=int(size) if size >= 0 else None)
        typed = {node.path for node in declared}
        return (*declared, *(node for path, node in nodes.items() if path not in typed))

    def _by_epoch(self) -> list[Scalar]:
        return [s for s in self._scalars if s.key.view == "epoch" and s.tag.startswith("epoch_")]

    def _by_batch(self) -> list[Scalar]:
        trained = [s for s in self._scalars if s.key.split == "train" and s.tag.startswith("batch_")]
        named = {s.tag for s in self._by_epoch()}
        return [s for s in trained if self._keras or f"epoch_{s.tag[6:]}" in named]

    def _numbered(self) -> Series | None:
        """A point for each epoch."""
        return _longest(s.track for s in self._by_epoch() if s.key.split == "train")

    def _join_fits(self) -> epochs.Fits | None:
        tracks, numbered = [s.track for s in self._by_batch()], self._numbered()
        if not (self._keras and tracks and numbered):
            return None
        found = epochs.find_fits(max(tracks, key=lambda track: len(track.written or track.points)), numbered)
        if found:
            self._scalars = [
                s._replace(track=found.shifted(s.track)) if s.track in tracks else s for s in self._scalars
            ]
        return found

    def _find_ends(self) -> epochs.Ends | None:
        evaluations = [
            track
            for name in self._keras
            for tag, track in self._directories[name].scalars.items()
            if tags.evaluated(tag)
        ]
        numbered = self._numbered()
        # Only Keras is known to count epochs there; another writer may have used the batch's step.
        if not numbered or not (self._keras or (len(numbered) > 1 and np.all(np.diff(numbered.steps) == 1))):
            return None
        return epochs.find_ends(numbered, _longest(s.track for s in self._by_batch()), _longest(evaluations))

    def _tracks(self) -> list[Track]:
        return [scalar.track for scalar in self._scalars] + [o.track for o in self.origins.values()]

    def _find_renumbered(self) -> dict[Track, epochs.Ends]:
        """The tags that count epochs, in a log where others count batches."""
        batches = _longest(scalar.track for scalar in self._scalars)
        found: dict[bytes, epochs.Ends | None] = {}
        for track in self._tracks() if batches else ():
            # Tags with the same steps were written together, and must stay together.
            if batches and (steps := track.steps.tobytes()) not in found:
                found[steps] = epochs.find_hidden_ends(_longest([track]) or batches, batches)
        return {track: ends for track in self._tracks() if (ends := found.get(track.steps.tobytes()))}

    def _series(self, scalar: Scalar) -> Series:
        points = scalar.track.points
        if scalar.key.view != "epoch":
            return points
        points = _last_at_each_step(points) if scalar.literal.view == "epoch" else points
        ends = self._ends if scalar.tag.startswith("epoch_") else None
        ends = ends or self._renumbered.get(scalar.track)
        return replace(points, steps=ends.step_of(points.steps)) if ends else points

    def _table(self, number: int, origin: Origin) -> Table:
        track = origin.track
        return Table(
            np.full(len(track.steps), number, np.int64),
            self.steps_of(origin, track.steps),
            track.wall_times,
            np.arange(len(track.steps), dtype=np.int64),
            dict(zip(buckets.COLUMNS, track.values.T, strict=True)),
        )

    def _epoch_marks(self) -> Iterator[marks.EpochEnd]:
        if self._ends:
            yield from map(marks.EpochEnd, self._ends.steps.tolist(), self._ends.epochs.tolist())

    def _skipped_epochs(self) -> str | None:
        """Keras's rule for writing batches also silences the end of an epoch."""
        batches, numbered = self._by_batch(), self._numbered()
        if not (self._keras and batches):
            return None
        every = int(np.gcd.reduce(self._directories["train"].scalars[batches[0].tag].steps))
        # A fit may begin at any epoch, so only a lone late one is a sign in itself.
        gaps = np.diff(numbered.steps if len(numbered) > 1 else [-1, *numbered.steps]) if numbered else None
        if every < 2 or (gaps is not None and np.all(gaps == 1)):
            return None
        return (
            f"with update_freq={every}, Keras writes an epoch's histograms and values only if it ends on a "
            f'multiple of {every} batches. Use update_freq="epoch" or "batch", or LayerView.'
        )

    def _missing(self) -> Iterator[marks.Missing]:
        present = {key.kind for key in self.origins}
        for kind in (kind for kind in KINDS if kind not in present and kind != DATA):
            if self._keras and kind == WEIGHTS:
                # Where an epoch's values were written, its histograms could have been too.
                skipped = None if self._numbered() else self._skipped_epochs()
                yield marks.Missing(
                    kind, skipped or "the stock callback writes them only with histogram_freq set."
                )
            elif self._keras:
                yield marks.Missing(kind, "the stock callback does not write them. LayerView does.")
            else:
                yield marks.Missing(kind, "no histogram of this stock log is tagged as such.")

    def _notes(self, shared_layers: frozenset[str]) -> Iterator[Note]:
        for directory in (*self._directories.values(), *self._members.values()):
            yield from directory.notes
        if not self._scalars and not self.origins:
            yield Note("This stock log holds no scalars or histograms.")
        if self.origins:
            yield Note(_ESTIMATED)
        if self.origins and not self._keras:
            yield Note("Histograms show as weights unless their tags name another kind, such as gradients.")
        if self._hides_order():
            yield Note(_UNORDERED)
        if any(scalar.key.view == "running" for scalar in self._scalars):
            yield Note(_RUNNING)
        yield from map(Note, self._remarks_on_steps())
        for key, origin in self.origins.items():
            # Before Keras 3.14 a tag held the weight's own name only.
            bare = bool(self._keras) and tags.is_keras_weight(origin.tag) and "/" not in key.path
            if origin.track.crowded or bare or paths.parent(key.path) in shared_layers:
                yield Note(_SHARED, key.path)
            if len(empty := np.flatnonzero(np.isnan(origin.track.values[:, 0]))):
                reason = "A histogram has no bins, which is what stock writers make of NaN or Inf."
                yield Note(reason, key.path, int(self.steps_of(origin, origin.track.steps)[empty[0]]))

    def _hides_order(self) -> bool:
        layers_at: dict[tuple[float, str], set[str]] = {}
        for key, origin in self.origins.items():
            when = float(origin.track.wall_times[0]), key.kind
            layers_at.setdefault(when, set()).add(paths.parent(key.path) or key.path)
        return not self._ordered and any(len(own) > 1 for own in layers_at.values())

    def _remarks_on_steps(self) -> Iterator[str]:
        if self._numbered() and (skipped := self._skipped_epochs()):
            yield f"Some epochs are missing: {skipped}"
        if self._fits:
            starts = ", ".join(f"{offset:,}" for offset in self._fits.offsets[self._fits.offsets > 0][:5])
            yield (
                "Keras counts batches from 1 in each fit. Those of a fit with initial_epoch are placed after "
                f"the epochs before it (step {starts}). TensorBoard's fast loader drops the earlier fit's."
            )
        if self._ends and not self._ends.exact:
            yield "The log does not say exactly at which step each epoch ended; those steps are estimated."
        if not self._ends and self._keras and self._by_epoch():
            yield (
                "The log does not say how many batches an epoch has, so the steps of epoch values and "
                "histograms are epoch numbers, from 0."
            )
        if self._renumbered:
            what = [f"{s.tag!r}" for s in self._scalars if s.track in self._renumbered][:3]
            what = ["histograms"] * any(o.track in self._renumbered for o in self.origins.values()) + what
            yield (
                f"Some tags count epochs and others batches. The first ({', '.join(what)}) are placed at the "
                "batch after which they were written, by their wall times."
            )
        elif self.origins and self._scalars:
            reach = max(int(self.steps_of(o, o.track.steps)[-1]) for o in self.origins.values())
            last = max(int(s.track.steps[-1]) for s in self._scalars if len(s.track.steps))
            if 0 < 10 * reach < last:
                yield (
                    f"The histograms end at step {reach:,} and the scalars at {last:,}. If they count "
                    "epochs, their wall times do not tell at which batch; zoom in to read them."
                )
        if any(track.rewound for track in self._tracks()):
            yield "Steps go back in this log, as after a second fit. Later points replace the earlier ones."


def _longest(tracks: Iterable[Track]) -> Series | None:
    track = max(tracks, key=lambda track: (len(track.steps), track.steps.max(initial=0)), default=None)
    return _last_at_each_step(track.points) if track else None


def _last_at_each_step(points: Series) -> Series:
    return series.select(points, np.diff(points.steps, append=np.iinfo(np.int64).max) != 0)

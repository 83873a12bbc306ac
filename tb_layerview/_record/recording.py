"""One segment being written. `Recorder`, `LayerView`, `watch` and the tracers all go through it.

Its methods trust their arguments; those that users call check them first.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tb_layerview._arrays.adapter import Held
from tb_layerview._arrays.dispatch import is_spread
from tb_layerview._core import limits, marks
from tb_layerview._core.errors import ArgumentError, StorageError
from tb_layerview._core.histogram import Histogram
from tb_layerview._core.tree import Node
from tb_layerview._core.version import VERSION
from tb_layerview._events import manifest, metadata, origins
from tb_layerview._events import marks as mark_records
from tb_layerview._events.manifest import Manifest
from tb_layerview._events.storage import Location
from tb_layerview._record import drift, exits, snapshots, workers
from tb_layerview._record.companions import Companions
from tb_layerview._record.declarations import Declarations
from tb_layerview._record.guard import Guard, attempt, cause_of
from tb_layerview._record.locks import ProcessLock
from tb_layerview._record.measure import Measurements
from tb_layerview._record.media.gallery import Gallery
from tb_layerview._record.points import Row
from tb_layerview._record.resuming import Start
from tb_layerview._record.schedule import Schedule
from tb_layerview._record.sink import Sink
from tb_layerview._record.team import Team
from tb_layerview._record.writer import Job, Rank, Writer

if TYPE_CHECKING:
    from tb_layerview._record.sampling.sampler import Sampler

_LIBRARIES = ("keras", "tensorflow", "jax", "torch", "numpy")


def check_writable(log_dir: Location) -> None:
    """A directory that cannot be written is an error at the start, and only then."""
    directory = log_dir / metadata.DIRECTORY
    with attempt() as outcome:
        directory.make_directory()
        (directory / ".writable").write(b"1")
        if directory.appendable:
            with contextlib.suppress(FileNotFoundError):
                os.remove((directory / ".writable").path)
    if outcome.error:
        raise StorageError(
            f"Cannot write to the log_dir {log_dir} ({cause_of(outcome.error)})."
        ) from outcome.error


class Recording:
    def __init__(
        self,
        log_dir: Location,
        start: Start,
        schedule: Schedule,
        config: Mapping[str, Any],
        write_images: bool = False,
    ) -> None:
        self.log_dir = log_dir
        self.start = start
        self.step = start.step
        self.schedule = schedule
        self.write_images = write_images
        job = workers.job()
        self.team = Team(job, lambda reason: self._complain(reason, "workers")) if job else None
        self.writes = job is None or job.rank == 0
        """False on all workers of a distributed job but the first; they write nothing."""
        self.closed = False
        self.guard = Guard(self.note)
        self.companions = Companions(log_dir, start.suffix, self.submit)
        self.gallery = Gallery(self.companions, self.submit, self._complain)
        self.directory = log_dir / metadata.DIRECTORY / str(start.segment)
        self.origins = drift.Origins(start.origins)
        self.before_close: list[Callable[[], None]] = []
        """Called in order by `close`, while writing is still possible."""
        self.is_abandoned: Callable[[], bool] = bool
        """Whether the loop that opened this has raised, so that it is no longer active."""
        self.scalar_names: set[str] = set()
        self.users_names: set[str] = set()
        """Scalars that the user logs for training batches. They win over ours of the same name."""
        self.users_loss: tuple[int, float | Held] | None = None
        """The latest of those that is named "loss", with its step."""
        self.sampler: Sampler | None = None

        self._writer = Writer(Sink(self.directory), self.guard)
        self._lock = ProcessLock()
        self._declarations = Declarations(self._declare)
        self._tables = itertools.count()
        self._timing = threading.local()
        self._notes: set[marks.Mark] = set()
        self._pid = os.getpid()

        if self.team:
            self.step, schedule.agree = self.team.first_step(start.step), self.team.agree
            self.start = replace(start, step=self.step)
            self.note(
                f"The job has {self.team.size} workers. Sharded tensors are merged from all of them; "
                "activations and the values of a batch are the first worker's alone."
            )
        versions = {
            n: str(getattr(sys.modules[n], "__version__", "")) for n in _LIBRARIES if sys.modules.get(n)
        }
        first_step = start.step if start.supersedes else None
        self._declare(Manifest(first_step, config, {"tb-layerview": VERSION, **versions}))
        if self.writes:
            with contextlib.suppress(OSError):  # The writer reports it, and tries again.
                self.directory.make_directory()  # The next writer in this log_dir must see it.
            if start.message:
                print(f"tb-layerview: {start.message}")
            if not log_dir.appendable:
                self.flush()
        # The writer's thread holds the guard, and through it this object, until all is written.
        exits.close_at_exit(self)

    def submit(self, job: Job, size: int = 0, rank: Rank = Rank.ESSENTIAL, *, urgent: bool = False) -> None:
        """Has the writer's thread run `job`, which holds about `size` bytes until then."""
        if self.writes:
            self._writer.put(job, size, rank, self.step, urgent=urgent)

    def restart(self, start: Start) -> None:
        """Makes this segment continue from elsewhere, for a caller that learns of it late."""
        directory = self.log_dir / metadata.DIRECTORY / str(start.segment)
        # The step is written first: under its new name, the old one would supersede the run.
        self._declare(Manifest(start.step))
        if directory != self.directory:
            self.submit(lambda sink: sink.move(directory))
        self.flush()
        self.start, self.step, self.directory = start, start.step, directory
        self.origins = drift.Origins(start.origins)
        if self.writes and start.message:
            print(f"tb-layerview: {start.message}")

    def configure(self, config: Mapping[str, Any]) -> None:
        self._declare(Manifest(config=config))

    def describe(self, nodes: Iterable[Node]) -> None:
        self._declarations.describe(nodes)

    def mark(self, mark: marks.Mark) -> None:
        rare = not isinstance(mark, (marks.Skipped, marks.Cost, marks.EpochStart, marks.EpochEnd))
        self.submit(
            lambda sink: sink.record(metadata.MARKS, mark_records.encode(mark)),
            512,
            Rank.ESSENTIAL if rare else Rank.SCALAR,
            urgent=isinstance(mark, marks.NonFinite),
        )

    def note(self, reason: str, path: str | None = None) -> None:
        """Makes a note, once, without a warning."""
        if self._is_new(marks.Note(reason, path)):
            self.mark(marks.Note(reason, path, self.step))

    def missing(
        self, kinds: Iterable[str], reason: str, path: str | None = None, *, warn: bool = True
    ) -> None:
        """Says once why these kinds are not recorded, on the run and (with `warn`) in a warning."""
        fresh = [kind for kind in kinds if self._is_new(marks.Missing(kind, reason, path))]
        for kind in fresh:
            self.mark(marks.Missing(kind, reason, path, self.step))
        if fresh and warn:
            where = f" for {path}" if path else ""
            self.guard.warn(f"{' and '.join(fresh).capitalize()} are not recorded{where}: {reason}", reason)

    def label(self, name: str, text: str) -> None:
        if self._is_new(marks.Label(name, text)):
            self.mark(marks.Label(name, text))

    def scalars(
        self,
        values: Mapping[str, float | Held],
        step: int,
        split: str = "train",
        view: str = "batch",
        wall_time: float | None = None,
    ) -> None:
        """`values` must not be changed afterwards."""
        first = not self.scalar_names
        if not self.scalar_names.issuperset(values):
            if len(self.scalar_names.union(values)) > limits.MAX_SCALAR_NAMES:
                raise ArgumentError(f"A run holds at most {limits.MAX_SCALAR_NAMES:,} scalar names.")
            self.scalar_names.update(values)
        if self.writes and values:
            row = Row(step, wall_time or time.time(), split, view, values)
            vectors = sum(
                getattr(value, "nbytes", 0) for value in values.values() if type(value) is not float
            )
            self._writer.put(row, 200 + 100 * len(values) + vectors, Rank.SCALAR, step, urgent=first)

    def tensors(self, values: Mapping[str, Any], kind: str, step: int, split: str = "train") -> None:
        """Summarizes the tensors, which are by path, before it returns."""
        self._declarations.numbers(values, kind, split)  # A limit raises before anything is measured.
        with self.measuring(kind, step, split) as measurements:
            for path, value in values.items():
                with measurements.reading(path):
                    measurements.add(path, value)
            for path, value in values.items() if self.write_images and kind == "weights" else ():
                with self.guard("Cannot picture the weights", path):
                    if self.writes and not is_spread(value):
                        self.gallery.weight(path, value, step, split)

    @contextlib.contextmanager
    def measuring(self, kind: str, step: int, split: str = "train") -> Iterator[Measurements]:
        """Records the tensors that the block adds. It is timed as a snapshot."""
        origins = self.origins if kind == "weights" and split == "train" else None
        with self.timed():
            measurements = Measurements(kind, self.guard, self.team, origins, writes=self.writes)
            yield measurements
            self.histograms(measurements.histograms(), kind, step, split)

    def histograms(
        self, histograms: Mapping[str, Histogram], kind: str, step: int, split: str = "train"
    ) -> None:
        if not histograms or not self.writes:
            return
        numbers = self._declarations.numbers(histograms, kind, split)
        table = next(self._tables)
        if fresh := self.origins.take_fresh():
            self.submit(functools.partial(self._write_origins, table, fresh))
        snapshot = snapshots.Snapshot(
            table, step, time.time(), dict(zip(numbers, histograms.values(), strict=True))
        )
        self._writer.put(snapshot.write, snapshot.nbytes, Rank.SNAPSHOT, step, urgent=table == 0)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Counts the block's time as a snapshot's. Blocks may nest."""
        outermost = not getattr(self._timing, "running", False)
        self._timing.running, began = True, time.perf_counter()
        try:
            yield
        finally:
            if outermost:
                self._timing.running = False
                self.schedule.charge(time.perf_counter() - began)

    def flush(self) -> None:
        if not self.closed:
            self._writer.flush()

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        if self.team and sys.exc_info()[1]:
            self.team.leave()  # The other workers are elsewhere, and must not delay the error.
        while self.before_close:
            with self.guard("Cannot record the end of the run"):
                self.before_close.pop(0)()
        if self.team:
            self.team.leave()
        self.closed = True
        self.mark(marks.Closed(self.step))
        self._writer.flush(closing=True)

    def _complain(self, reason: str, topic: str) -> None:
        if self.guard.warn(reason, topic):
            self.note(reason)

    def _is_new(self, mark: marks.Mark) -> bool:
        with self._lock:
            known = len(self._notes)
            self._notes.add(mark)
            return len(self._notes) > known

    def _write_origins(self, table: int, samples: Mapping[str, Any], sink: Sink) -> None:
        for name, content in origins.files(table, samples):
            sink.file(self.directory / name, content)

    def _declare(self, addition: Manifest) -> None:
        def write(sink: Sink) -> None:
            for part in manifest.split(addition):
                sink.record(metadata.MANIFEST, manifest.encode(part))

        # The first makes the run visible, even if the process is killed at once.
        self.submit(write, urgent=addition.start is not None)

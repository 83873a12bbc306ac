"""Whether a writer starts a new run in its `log_dir` or continues the newest, and from where."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from tb_layerview._core import marks
from tb_layerview._core.series import check_choice
from tb_layerview._events import metadata, origins
from tb_layerview._events.metadata import SegmentName
from tb_layerview._events.storage import Location
from tb_layerview._runs.catalog import Catalog
from tb_layerview._runs.file_source import FileSource
from tb_layerview._runs.log import RunLog
from tb_layerview._session.arguments import check_step

_ALWAYS = 'resume="always"'


@dataclass(frozen=True)
class Request:
    """The user's `resume` and `initial_step`."""

    resume: str
    initial_step: int | None

    @classmethod
    def of(cls, resume: object, initial_step: object) -> Request:
        step = None if initial_step is None else check_step(initial_step, "initial_step")
        return cls(check_choice(resume, ("auto", "always", "never"), "resume"), step)


@dataclass(frozen=True)
class Evidence:
    """What a training loop knows at its first batch."""

    recorded: tuple[str, int] | None = None
    """The run and step that this very model reached in this `log_dir`."""
    iterations: int = 0
    """The optimizer's own count of batches."""
    epoch: int = 0
    step: int = 0
    """A trainer's own count of steps, which even a new run starts from."""


@dataclass(frozen=True)
class Start:
    segment: SegmentName
    step: int
    message: str | None = None
    """The line to log, when `log_dir` was in use."""
    suffix: str | None = None
    """Of the stock directories of the run that is continued."""
    origins: dict[str, NDArray[Any]] = field(default_factory=dict)
    supersedes: bool = True
    """False for a segment that only evaluates: the training after its step still stands."""
    assumed: bool = False
    """Whether `step` is the end of the log for want of anything better."""

    @property
    def continues(self) -> bool:
        return self.segment.number > 1


class _Earlier:
    """A run that is already in `log_dir`. Its records are read only if they are needed."""

    def __init__(self, log_dir: Location, segments: list[SegmentName]) -> None:
        self.segments = segments
        self._log_dir = log_dir

    @cached_property
    def _source(self) -> FileSource:
        return FileSource(self._log_dir, metadata.DIRECTORY)

    @cached_property
    def log(self) -> RunLog:
        catalog = Catalog(self._source)
        for name, place in catalog.places().items():
            if place.directories[0].startswith(f"{metadata.DIRECTORY}/{self.segments[0].run}"):
                return catalog.log(name)
        return RunLog("", [])

    def start(self, step: int, message: str) -> Start:
        samples: dict[str, NDArray[Any]] = {}
        for segment in self.segments if step else ():  # From step 0, the weights start afresh.
            samples.update(origins.read(self._log_dir / metadata.DIRECTORY / str(segment)))
        first = FileSource(self._log_dir, f"{metadata.DIRECTORY}/{self.segments[0]}")
        suffix = next(iter(first.claimed_suffixes().values()), None)
        return Start(self.segments[-1].following(), step, message, suffix, samples)


def read_log(log_dir: Location, segment: SegmentName) -> RunLog:
    """What is stored of the run that `segment` belongs to."""
    return _Earlier(log_dir, [segment]).log


def runs_in(log_dir: Location) -> dict[str, list[SegmentName]]:
    """The segments of each run, oldest first."""
    runs: dict[str, list[SegmentName]] = {}
    for segment in sorted(filter(None, map(SegmentName.parse, (log_dir / metadata.DIRECTORY).directories()))):
        runs.setdefault(segment.run, []).append(segment)
    return runs


def continuation(log_dir: Location, run: str, step: int, message: str) -> Start:
    return _Earlier(log_dir, runs_in(log_dir)[run]).start(step, message)


def decide(log_dir: Location, request: Request, evidence: Evidence | None = None) -> Start:
    evidence = evidence or Evidence()
    runs = runs_in(log_dir)
    first_step = request.initial_step or evidence.step
    if not runs:
        return Start(SegmentName.first(1), first_step)

    def named(run: str | None) -> str:
        number = list(runs).index(run) + 1 if run else len(runs) + 1
        return repr(log_dir.name + (f" ({number})" if number > 1 else ""))

    def continuing(run: str, where: Callable[[_Earlier], tuple[int, str] | None]) -> Start | None:
        earlier = _Earlier(log_dir, runs[run])
        found = where(earlier)
        if found is None:
            return None
        start = earlier.start(found[0], f"continuing run {named(run)} from step {found[0]:,} ({found[1]})")
        return replace(start, assumed=found[1] == _ALWAYS)

    start = None
    if (
        request.resume == "auto"
        and request.initial_step is None
        and evidence.recorded
        and evidence.recorded[0] in runs
    ):
        run, step = evidence.recorded
        start = continuing(run, lambda _: (step, "this model was recorded there before"))
    elif request.resume != "never":
        # A script may evaluate before it resumes, which is a run of its own.
        candidates = list(runs)[::-1][: None if evidence.step else 1]
        starts = (continuing(run, lambda earlier: _step_in(earlier, request, evidence)) for run in candidates)
        start = next(filter(None, starts), None)
    newest = list(runs.values())[-1][0]
    message = f"{log_dir} is in use; starting a new run, {named(None)}"
    return start or Start(SegmentName.first(newest.run_number + 1), first_step, message)


def _step_in(earlier: _Earlier, request: Request, evidence: Evidence) -> tuple[int, str] | None:
    if request.initial_step is not None:
        return request.initial_step, "initial_step"
    # A run that was closed before this step cannot have made the trainer's checkpoint.
    if evidence.step and (evidence.step <= earlier.log.last_step or not earlier.log.closed):
        return evidence.step, "the trainer's step"
    if evidence.iterations and (step := _step_of_iteration(earlier.log, evidence.iterations)) is not None:
        return step, "the restored optimizer's iteration count"
    if evidence.epoch and (step := _step_of_epoch(earlier.log, evidence.epoch)) is not None:
        return step, f"where epoch {evidence.epoch + 1} starts"
    return (earlier.log.last_step, _ALWAYS) if request.resume == "always" else None


def _step_of_iteration(log: RunLog, count: int) -> int | None:
    end = log.last_step
    for i, anchor in enumerate(reversed(log.marks_of(marks.Iterations))):
        step = anchor.step + count - anchor.count
        # A kill loses the log's last moments, so a checkpoint may lie a little past its end.
        if anchor.step <= step <= end + (_steps_lost(log) if i == 0 else 0):
            return step
        end = anchor.step
    return None


def _steps_lost(log: RunLog) -> int:
    """How many steps a killed writer may have run in the seconds that it did not write."""
    if log.closed:
        return 0
    recent = [s for key in log.scalar_keys if key.split == "train" and len(s := log.scalars(key)) > 1]
    seconds = [(s.wall_times[-1] - s.wall_times[-2]) / max(s.steps[-1] - s.steps[-2], 1) for s in recent]
    return int(3 / max(min(seconds, default=0), 1e-4)) + 1


def _step_of_epoch(log: RunLog, epoch: int) -> int | None:
    for mark in reversed(log.marks):
        if isinstance(mark, marks.EpochStart) and mark.epoch == epoch:
            return mark.step
        if isinstance(mark, marks.EpochEnd) and mark.epoch == epoch - 1:
            return mark.step
    return None

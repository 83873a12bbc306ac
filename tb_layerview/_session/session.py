"""One open run. It puts its parts together, hands them out, and closes them in order."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tb_layerview._core import marks, messages
from tb_layerview._core.guard import Guard
from tb_layerview._core.locks import ProcessLock
from tb_layerview._core.version import VERSION
from tb_layerview._events.manifest import Manifest
from tb_layerview._events.storage import Location
from tb_layerview._measuring import drift
from tb_layerview._session import exits, trials, workers
from tb_layerview._session.budget import CHECKS
from tb_layerview._session.live import Live, Reaction, small_history
from tb_layerview._session.notes import Notes
from tb_layerview._session.resuming import Start
from tb_layerview._session.scalars import ScalarLog
from tb_layerview._session.schedule import Schedule
from tb_layerview._session.summary import SummarizingWriter
from tb_layerview._session.tensors import TensorLog
from tb_layerview._session.worker_group import WorkerGroup

_LIBRARIES = ("keras", "tensorflow", "jax", "torch", "numpy")
_T = TypeVar("_T")
_lock = ProcessLock()


class Session:
    def __init__(
        self,
        log_dir: Location,
        start: Start,
        schedule: Schedule,
        config: Mapping[str, Any],
        reaction: Reaction,
    ) -> None:
        job = workers.job()
        self.log_dir = log_dir
        self.start = start
        self.step = start.step
        self.schedule = schedule
        self.notes: Notes = Notes(lambda mark: self.writer.mark(mark), lambda: self.step)
        self.group = WorkerGroup(job, lambda reason: self.notes.warn(reason, "workers")) if job else None
        self.writer: SummarizingWriter = SummarizingWriter(
            log_dir,
            start.segment,
            self.guard,
            lambda: self.step,
            functools.partial(schedule.budget.spend, CHECKS),
            writes=job is None or job.rank == 0,
        )
        self.scalars = ScalarLog(self.writer, self.guard, schedule.budget)
        self.tensors = TensorLog(self.writer, schedule, self.guard, self.group, drift.Origins(start.origins))
        earlier = small_history(log_dir, start) if self.writer.writes else ()
        self.live = Live(
            self.writer.summary if self.writer.writes else None,
            earlier,
            reaction,
            schedule.budget,
            self.guard,
        )
        self.closed = False
        self.before_close: list[Callable[[], None]] = []
        """Called in order by `close`, while writing is still possible."""
        self.before_flush: list[Callable[[], None]] = [self.scalars.flush]
        """They hand over what has been held back."""
        self._extensions: dict[type, Any] = {}
        self._pid = os.getpid()

        if self.group:
            self.step, schedule.agree = self.group.first_step(start.step), self.group.agree
            self.live.agree = self.group.agree_to_stop
            self.start = replace(start, step=self.step)
            self.notes.add(
                f"The job has {self.group.size} workers. Sharded tensors are merged from all of them; "
                "activations and the values that a batch logs are the first worker's alone."
            )
        settings = {**trials.settings(), **config}
        self.writer.open(Manifest(start.step if start.supersedes else None, settings, _versions()))
        if not start.provisional:
            self.announce()
        # The writer's thread holds the guard, and through it this object, until all is written.
        exits.close_at_exit(self)

    @property
    def guard(self) -> Guard:
        return self.notes.guard

    def extension(self, cls: type[_T], make: Callable[[], _T]) -> _T:
        """The run's one `cls`, made when it is first asked for. Higher packages keep their state in it."""
        with _lock:
            if cls not in self._extensions:
                self._extensions[cls] = make()
            found: _T = self._extensions[cls]
            return found

    def has_extension(self, cls: type) -> bool:
        return cls in self._extensions

    def restart(self, start: Start) -> None:
        """Makes this segment continue from elsewhere, for a caller that learns of it late."""
        # The step is written first: under its new name, the old one would supersede the run.
        self.writer.declare(Manifest(start.step))
        self.writer.rename(start.segment)
        self.start, self.step = start, start.step
        self.tensors.origins = drift.Origins(start.origins)
        self.announce()

    def first_batch_is(self, step: int) -> None:
        """A loop that was restored from a checkpoint may start before the end of its log."""
        if self.start.assumed:
            before = step < self.start.step
            self.start = replace(
                self.start, step=max(step - 1, 0) if before else self.start.step, assumed=False
            )
            if before:
                self.writer.declare(Manifest(self.start.step))

    def flush(self) -> None:
        if not self.closed:
            self._hand_over()
            self.writer.flush()

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        if self.group and sys.exc_info()[1]:
            self.group.leave()  # The other workers are elsewhere, and must not delay the error.
        while self.before_close:
            with self.guard("Cannot record the end of the run"):
                self.before_close.pop(0)()
        if self.group:
            self.group.leave()
        self.announce()
        self._hand_over()
        self.closed = True
        self.writer.mark(marks.Closed(self.step))
        self.writer.flush(closing=True)
        if self.start.supersedes:
            self.live.finish()

    def _hand_over(self) -> None:
        for flush in self.before_flush:
            flush()

    def announce(self) -> None:
        """Says once which run this is."""
        if self.writer.writes and self.start.message:
            messages.log(self.start.message)
            self.start = replace(self.start, message=None)


def _versions() -> dict[str, str]:
    loaded = {n: str(getattr(sys.modules[n], "__version__", "")) for n in _LIBRARIES if sys.modules.get(n)}
    return {"tb-layerview": VERSION, **loaded}

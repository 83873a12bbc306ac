"""`watch`: records a PyTorch model from a loop that stays as it is."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from tb_layerview._core import limits, marks, paths
from tb_layerview._core.errors import ArgumentTypeError, LayerViewError
from tb_layerview._core.kinds import KINDS, check_kinds
from tb_layerview._core.paths import PathFilter
from tb_layerview._recorder import active
from tb_layerview._session.session import Session
from tb_layerview.torch import _sharding, _stepping
from tb_layerview.torch._activations import Activations
from tb_layerview.torch._checks import Checks
from tb_layerview.torch._pulse import Pulse
from tb_layerview.torch._snapshots import Snapshots
from tb_layerview.torch._taps import Tap, Taps

_FAILURE = "Cannot record an update"
_LOOKBACK = 1024

_watchers: weakref.WeakKeyDictionary[Session, list[weakref.ref[_Watcher]]] = weakref.WeakKeyDictionary()


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    name: str | None = None,
    scaler: Any = None,
    kinds: Iterable[str] = KINDS,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> Watch:
    """Records `model` to the active recorder, until that closes or the handle is removed.

    Args:
        model: A `torch.nn.Module`, compiled or not.
        optimizer: Its optimizer. The updates of the first one watched are the run's steps.
            Without one, only weights and activations are recorded.
        name: A prefix for the paths, so that several models share a run.
        scaler: The `GradScaler`, if any, so that the updates it skips are counted and marked.
        kinds: Any of "weights", "gradients", "updates" and "activations".
        include: Globs on paths. A match covers everything below it.
        exclude: The same, and it wins over `include`.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    optimizer, scaler = _stepping.unwrap(optimizer, scaler)
    prefix = "" if name is None else paths.join("", limits.check_name(name, "name"))
    chosen, selection = check_kinds(kinds), PathFilter.of(include, exclude)
    session = active.current()
    if session is None:
        raise LayerViewError(
            "watch needs an active recorder. Call it inside `with tb_layerview.Recorder(log_dir):`."
        )
    module, chosen = _sharding.unwrap(model, chosen, session, prefix)
    snapshots = Snapshots(session, module, optimizer, prefix, selection, chosen)
    return Watch(_Watcher(session, snapshots, scaler))


class Watch:
    """What `watch` returns."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    def remove(self) -> None:
        """Takes the weights a last time and removes every hook. Closing the recorder does so too."""
        self._watcher.remove()


class _Watcher:
    """Listens to the taps and the optimizer, and works out which step each event belongs to."""

    def __init__(self, session: Session, snapshots: Snapshots, scaler: Any) -> None:
        self._session = session
        self._snapshots = snapshots
        self._optimizer = snapshots.optimizer
        self._done = session.step
        """The latest step that is recorded for this model."""
        self._step: int | None = None
        """The step under way; None after a second update within one step of the run."""
        self._due = False
        self._activations = Activations()
        self._checks = Checks()
        self._pulse = Pulse(session, snapshots.prefix, snapshots.weights)
        self._taps = Taps(snapshots.model, self)
        self._stepping = _stepping.Stepping(self._optimizer, scaler, self) if self._optimizer else None

        if scripted := self._taps.attach(
            snapshots.anatomy.layers if "activations" in snapshots.kinds else {}
        ):
            reason = "a TorchScript module takes no hooks."
            session.notes.missing(["activations"], reason, scripted[0] or None)
        self._follow_parameters()
        _watchers.setdefault(session, []).append(weakref.ref(self))
        session.before_close.insert(0, self.remove)
        snapshots.first()
        self._prepare()

    def remove(self) -> None:
        session = self._session
        if self not in self._peers():
            return
        _watchers[session].remove(weakref.ref(self))
        if self.remove in session.before_close:
            session.before_close.remove(self.remove)
        self._taps.remove()
        self._checks.remove()
        if self._stepping:
            self._stepping.remove()
        with session.guard(_FAILURE):
            self._pulse.settle()
            if not self._optimizer:
                self._write_activations()
            self._snapshots.last(max(session.step, self._done))

    def pass_begins(self) -> None:
        with self._session.guard(_FAILURE):
            self._pulse.settle()
            self._prepare()

    def pass_ends(self, outputs: list[Any]) -> None:
        with self._session.guard("Cannot read the activations"):
            if not self._optimizer:
                # No update ends the step, so its first pass stands for it.
                self._write_activations()
                self._checks.take()
                return
            if "gradients" in self._snapshots.kinds:
                self._checks.follow_outputs(outputs)
            if self._taps.armed:
                self._activations.end_pass(outputs, self._snapshots.anatomy.parameters.values())

    def witness(self, tap: Tap, value: Any) -> None:
        self._checks.trail.forward.add(tap.path, value)

    def output(self, tap: Tap, index: int, tensor: Any) -> None:
        if self._taps.armed:
            with self._session.guard("Cannot read the activations", tap.path), self._session.schedule.timed():
                self._activations.add(tap, index, tensor)

    def before_update(self, scale: float) -> None:
        snapshots = self._snapshots
        with self._session.guard(_FAILURE):
            self._pulse.settle()
            self._prepare()
            trail = self._checks.take()
            if self._step is None:
                return
            if self._due or not snapshots.anatomy.built:
                snapshots.look_again(self._done)
                self._follow_parameters()
            gradients = snapshots.gradients()
            measured = gradients if "gradients" in snapshots.kinds else {}
            self._pulse.measure(self._step, measured, scale, self._optimizer, trail)
            if self._due:
                self._write_activations()
                snapshots.before_update(self._step, gradients, scale)

    def after_update(self, *, skipped: bool) -> None:
        with self._session.guard(_FAILURE):
            if skipped:
                self._pulse.settle()
                self._prepare()
            trail, step = self._checks.take(), self._step
            if step is None:
                return
            self._done = step
            if self._leads():
                self._session.step = step
            if skipped:
                self._pulse.skip(step, trail)
            if self._due:
                self._write_activations()
                self._snapshots.after_update(step)
                self._session.writer.mark(marks.Cost(step, self._session.schedule.share))
            self._pulse.finish(thorough=self._due)
            for watcher in self._peers():
                watcher._prepare()

    def _prepare(self) -> None:
        """Finds the step that the next update makes, and arms the taps if it gets a snapshot."""
        now, vitals = self._session.step, self._pulse.vitals
        if not self._optimizer and now != self._done:
            self._write_activations()
            self._done = now
            if self._session.schedule.due(now):
                self._snapshots.look_again(now)
                self._snapshots.weights(now)
        # A second optimizer may update before the first or after it, more often or less.
        upcoming = now + 1 if self._leads() else min(max(self._done + 1, now), now + 1)
        step = upcoming if self._leads() or upcoming > self._done else None
        if step != self._step:
            self._step, self._activations = step, Activations()
            first = upcoming if self._leads() else max(self._done + 1, upcoming - _LOOKBACK)
            self._arm(any(map(self._session.schedule.due, range(first, upcoming + 1))))
        if vitals.snapshot_wanted and step is not None:
            vitals.snapshot_wanted = False
            self._arm(self._snapshots.enabled)

    def _arm(self, due: bool) -> None:
        self._due = due
        self._taps.armed = due and "activations" in self._snapshots.kinds

    def _write_activations(self) -> None:
        if self._taps.armed and self._step is not None:
            self._taps.armed = False
            activations, self._activations = self._activations, Activations()
            self._snapshots.activations(self._step, activations)

    def _follow_parameters(self) -> None:
        if self._optimizer and "gradients" in self._snapshots.kinds:
            self._checks.follow_parameters(self._snapshots.trained)

    def _peers(self) -> list[_Watcher]:
        return [watcher for ref in _watchers.get(self._session, ()) if (watcher := ref())]

    def _leads(self) -> bool:
        first = next((watcher for watcher in self._peers() if watcher._optimizer), None)
        return first is self

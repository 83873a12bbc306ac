"""Listens to one model's hooks, and hands its passes to the engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tb_layerview._core import overrides, scalar_roles
from tb_layerview._core.kinds import ACTIVATIONS, DATA, TABLE
from tb_layerview._core.paths import PathFilter
from tb_layerview._measuring.pooling import UNREADABLE
from tb_layerview._session.budget import CHECKS
from tb_layerview._session.session import Session
from tb_layerview._training.activations import Activations
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_monitor import monitor_for
from tb_layerview.torch._held_calls import HeldCall
from tb_layerview.torch._inspector import Inspector
from tb_layerview.torch._module_hooks import FAILURE, ModuleHooks
from tb_layerview.torch._modules import Modules
from tb_layerview.torch._passes import Passes


class _Watchers(list["Watcher"]):
    """Those of one session."""


class _Expected(NamedTuple):
    """What a trainer knows of a step before it is made."""

    step: int | None = None
    epoch: int | None = None
    batch: int | None = None
    ends_epoch: bool = False
    last: bool = False


def itself(weight: Any) -> Any:
    return weight


class Watcher:
    """Of a model without an optimizer: it follows the run's step, and a step's first pass stands for it."""

    def __init__(
        self, session: Session, model: Any, root: str, selection: PathFilter, kinds: frozenset[str]
    ) -> None:
        self._session, self._notes = session, session.notes
        self._walk: Callable[[], ModelTree] = functools.partial(
            ModelTree.of, model, Modules(), root, selection
        )
        self._monitor = monitor_for(session, tree := self._walk(), kinds)
        self._hooks = ModuleHooks(tree, self, session.guard, outputs=ACTIVATIONS in kinds, data=DATA in kinds)
        self._passes, self._inspector = Passes(), Inspector()
        self._step: int | None = None
        """The step under way; None after a second update within one step of the run."""
        self._expected = _Expected()
        self._peers = session.extension(_Watchers, _Watchers)
        self._removal = contextlib.ExitStack()
        self._removal.callback(self._hooks.remove)

    def start(self) -> None:
        self._peers.append(self)
        self._session.before_close.insert(0, self.remove)
        if self._monitor.records(ACTIVATIONS) and (scripted := self._hooks.scripted()):
            self._notes.missing([ACTIVATIONS], "a TorchScript module takes no hooks.", scripted[0] or None)
        with self._guarded():
            self._explain_gaps()
            self._monitor.start(self._session.step, itself)
            self._plan()

    def remove(self) -> None:
        if self not in self._peers:
            return
        self._peers.remove(self)
        if self.remove in self._session.before_close:
            self._session.before_close.remove(self.remove)
        with self._removal, self._guarded():
            self._monitor.conclude()
            self._walk_again()
            self._monitor.finish(self._end(), itself)

    def expect(self, epoch: int | None, batch: int | None, *, ends_epoch: bool, last: bool) -> None:
        """Of the run's next step."""
        self._expected = _Expected(self._session.step + 1, epoch, batch, ends_epoch, last)
        self._plan()

    def end_epoch(self, epoch: int, *, last: bool) -> None:
        self._monitor.end_epoch(self._session.step, epoch, itself, last=last)

    def count_calls_of(self, optimizer: Any) -> None:
        """Makes the run's steps those of an optimizer that takes no hooks."""
        step = optimizer.step

        @functools.wraps(step)
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            self._session.step += self._peers[:1] == [self]
            return result

        with self._guarded():
            self._removal.callback(overrides.place(optimizer, "step", counted))

    def pass_begins(self) -> None:
        with self._session.schedule.budget.spending(CHECKS):
            if not self._session.scalars.is_waiting:  # Otherwise the loss arrives with the next norms.
                self._monitor.conclude()
            self._plan()

    def pass_ends(self, outputs: list[Any], *, training: bool) -> None:
        if training:
            self._record_activations()

    def output(self, path: str, position: int, tensor: Any, mask: Any, name: str, *, training: bool) -> None:
        if self._hooks.armed:
            with self._session.schedule.timed():
                monitor, inspector = self._monitor, self._inspector
                activations = self._passes.current(monitor.tree, training=training)
                if monitor.records(ACTIVATIONS):
                    then = inspector.functions.get(path, "")
                    activations.add(path, position, tensor.detach(), mask, name, then=then)
                inspector.add_output(path, position, tensor)
                is_loss = not tensor.dim() or scalar_roles.from_name(name).role == scalar_roles.LOSS
                if path == monitor.tree.root and monitor.records(DATA) and not is_loss:
                    inspector.add_model_output(
                        activations, name or (str(position) if position else ""), tensor
                    )

    def input(self, path: str, tensor: Any) -> None:
        """Only an optimizer's steps are inspected."""

    def _explain_gaps(self) -> None:
        self._lacks_optimizer("watch was given no optimizer.", warn=False)

    def _plan(self) -> None:
        now = self._session.step
        if self._step != now + 1:
            if self._step is not None:
                self._record_activations()
                if self._session.schedule.due(now):
                    self._walk_again()
                self._monitor.pass_step(now, itself)
            self._step = now + 1
            self._arm(self._step)
        self._hooks.take_calls()

    def _arm(self, step: int, since: int | None = None) -> None:
        known = self._known_of(step)
        ends_epoch = known.epoch if known.ends_epoch else None
        self._hooks.armed = self._monitor.plan(step, since=since, ends_epoch=ends_epoch, last=known.last)

    def _known_of(self, step: int) -> _Expected:
        return self._expected if self._expected.step == step else _Expected()

    def _end(self) -> int:
        """Records what is left, and returns the last step."""
        self._record_activations()
        return self._session.step

    def _record_activations(self) -> None:
        if self._step is not None:
            self._monitor.add_activations(self._step, self._take_activations(self._hooks.take_calls()[0]))
            self._inspector.clear()

    def _take_activations(self, calls: list[HeldCall]) -> Activations | None:
        armed, self._hooks.armed = self._hooks.armed, False
        activations = self._passes.take(self._monitor.tree) if armed else None
        if activations and self._monitor.records(DATA):
            with self._session.schedule.timed(), self._notes.guard(UNREADABLE):
                self._inspector.add_data(activations, calls)
        return activations

    def _walk_again(self) -> None:
        with self._session.schedule.timed():
            was_built = self._monitor.tree.built
            self._monitor.describe(self._walk())
            self._hooks.follow(self._monitor.tree)
        if not was_built:
            self._monitor.start(self._session.step, itself)

    def _lacks_optimizer(self, reason: str, *, warn: bool) -> None:
        kinds = [name for name, kind in TABLE.items() if kind.needs_optimizer and self._monitor.records(name)]
        self._notes.missing(kinds, reason, self._monitor.tree.root or None, warn=warn)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._session.schedule.budget.spending(CHECKS), self._notes.guard(FAILURE), torch.no_grad():
            yield

"""Listens to one model's hooks and to its optimizer's, and reports each step to the engine."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tb_layerview._core import overrides
from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS, TABLE
from tb_layerview._core.paths import PathFilter
from tb_layerview._measuring.torch_adapter import is_capturing
from tb_layerview._session.budget import CHECKS
from tb_layerview._session.session import Session
from tb_layerview._training.activations import Activations
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_counter import StepCounter, Updater
from tb_layerview._training.step_monitor import monitor_for
from tb_layerview._training.step_report import Rate, StepReport
from tb_layerview.torch import _internals, _norms, _sharding
from tb_layerview.torch._gradients import Gradients
from tb_layerview.torch._module_hooks import FAILURE, ModuleHooks
from tb_layerview.torch._modules import Modules
from tb_layerview.torch._optimizer_hooks import OptimizerHooks, loss_scale
from tb_layerview.torch._passes import Passes
from tb_layerview.torch._second_look import second_look

_NO_PASS = (
    "no module was called with gradients on. If the model was compiled and run before watch, call "
    "torch.compiler.reset() after watch."
)


_CAPTURED = "Updates that a CUDA graph replays are not recorded, since a replay runs no hooks."


class _Watchers(list["Watcher"]):
    """Those of one session."""


class _Expected(NamedTuple):
    """What a trainer knows of a step before it is made."""

    step: int | None = None
    epoch: int | None = None
    batch: int | None = None
    ends_epoch: bool = False
    last: bool = False


def _itself(weight: Any) -> Any:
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
        self._hooks = ModuleHooks(tree, self, session.guard, outputs=ACTIVATIONS in kinds)
        self._passes = Passes()
        self._has_activations = False
        self._step: int | None = None
        """The step under way; None after a second update within one step of the run."""
        self._expected = _Expected()
        self._peers = session.extension(_Watchers, _Watchers)
        self._removal = contextlib.ExitStack()
        self._removal.callback(self._hooks.remove)

    def start(self) -> None:
        self._peers.append(self)
        self._session.before_close.insert(0, self.remove)
        if scripted := self._hooks.scripted():
            self._notes.missing([ACTIVATIONS], "a TorchScript module takes no hooks.", scripted[0] or None)
        with self._guarded():
            self._explain_gaps()
            self._monitor.start(self._session.step, _itself)
            self._plan()

    def remove(self) -> None:
        if self not in self._peers:
            return
        self._peers.remove(self)
        if self.remove in self._session.before_close:
            self._session.before_close.remove(self.remove)
        with self._removal, self._guarded():
            self._monitor.conclude()
            self._look_again()
            self._monitor.finish(self._end(), _itself)

    def expect(self, epoch: int | None, batch: int | None, *, ends_epoch: bool, last: bool) -> None:
        """Of the run's next step."""
        self._expected = _Expected(self._session.step + 1, epoch, batch, ends_epoch, last)
        self._plan()

    def end_epoch(self, epoch: int, *, last: bool) -> None:
        self._monitor.end_epoch(self._session.step, epoch, _itself, last=last)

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
                activations = self._passes.current(self._monitor.tree, training=training)
                activations.add(path, position, tensor, mask, name)

    def _explain_gaps(self) -> None:
        self._lacks_optimizer("watch was given no optimizer.", warn=False)

    def _plan(self) -> None:
        now = self._session.step
        self._hooks.take_calls()
        if self._step != now + 1:
            if self._step is not None:
                self._record_activations()
                if self._session.schedule.due(now):
                    self._look_again()
                self._monitor.pass_step(now, _itself)
            self._step = now + 1
            self._arm(self._step)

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
            self._monitor.add_activations(self._step, self._take_activations())

    def _take_activations(self) -> Activations | None:
        armed, self._hooks.armed = self._hooks.armed, False
        return self._passes.take(self._monitor.tree) if armed else None

    def _look_again(self) -> None:
        with self._session.schedule.timed():
            was_built = self._monitor.tree.built
            self._monitor.describe(self._walk())
            self._hooks.follow(self._monitor.tree)
        if not was_built:
            self._monitor.start(self._session.step, _itself)

    def _lacks_optimizer(self, reason: str, *, warn: bool) -> None:
        kinds = [name for name, kind in TABLE.items() if kind.needs_optimizer and self._monitor.records(name)]
        self._notes.missing(kinds, reason, self._monitor.tree.root or None, warn=warn)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._session.schedule.budget.spending(CHECKS), self._notes.guard(FAILURE), torch.no_grad():
            yield


class TrainingWatcher(Watcher):
    """Of a model with an optimizer, whose updates end its steps."""

    def follow(self, chain: list[Any], scaler: Any) -> None:
        """`chain` holds the optimizer, and those that it wraps."""
        session, tree = self._session, self._monitor.tree
        self._chain = chain
        self._updating = False
        """Passes within an update, such as those of a line search, belong to no step."""
        for peer in list(self._peers):
            if isinstance(peer, TrainingWatcher) and peer._watches(tree, chain):
                peer.remove()
        self._gradients = Gradients(chain[0], session.group, session.scalars.fetch_along)
        self._counter = session.extension(StepCounter, lambda: StepCounter(session))
        self._updater = Updater(
            tree.root, frozenset(map(id, self._gradients.trained(tree).values())), self.remove
        )
        self._counter.join(self._updater)
        self._removal.callback(self._counter.leave, self._updater)
        self._removal.callback(OptimizerHooks(chain, scaler, self).remove)
        if self._monitor.records(GRADIENTS):
            self._removal.enter_context(_internals.CLIPPING.listening(self._before_clipping))
        self._hooks.holds_output = scaler is not None or not self._monitor.records(GRADIENTS)

    @property
    def has_updated(self) -> bool:
        return self._updater.has_updated

    def pass_begins(self) -> None:
        if not self._updating:
            super().pass_begins()

    def pass_ends(self, outputs: list[Any], *, training: bool) -> None:
        self._passes.end_pass(outputs, self._gradients.trained(self._monitor.tree).values())

    def before_update(self, optimizer: Any) -> None:
        with self._guarded():
            if _internals.is_real_run():
                self._report(loss_scale(optimizer))
            elif is_capturing():
                self._notes.warn(_CAPTURED)

    def after_update(self) -> None:
        with self._guarded():
            updating, self._updating = self._updating, False
            if updating and self._step is not None:
                self._hooks.take_calls()
                self._counter.end_update(self._updater, self._step)
                self._monitor.after_update(_itself)
                for peer in self._peers:
                    peer._plan()

    def skipped(self) -> None:
        with self._guarded():
            self._report(None)
        self.after_update()

    def _report(self, scale: float | None) -> None:
        """`scale` is None for an update that loss scaling skips."""
        monitor, (calls, output) = self._monitor, self._hooks.take_calls()
        self._updating = False
        if self._step != self._counter.next_step(self._updater):
            self._plan()
        self._updating = True
        self._counter.begin_update(self._updater)
        monitor.scalars.number = self._updater.number
        if self._step is None:
            return
        if monitor.due or not monitor.tree.built:
            self._look_again()
        gradients = self._gradients.present(monitor.tree) if scale else {}
        norms, unclipped = self._gradients.norms(
            gradients if monitor.records(GRADIENTS) else {}, scale or 1.0
        )
        rate = self._chain[0].param_groups[0].get("lr") if scale else None
        updated = self._updater.has_updated
        activations = self._take_activations()
        monitor.report(
            StepReport(
                self._step,
                rates=() if rate is None else (Rate(float(rate)),),
                norms=norms,
                unclipped_norms=unclipped,
                skipped=scale is None,
                broken_output=norms is None and any(map(_is_broken, output or ())),
                second_look=functools.partial(
                    second_look, monitor.tree, calls, self._chain[-1], updated=updated
                ),
                evaluation_mode=bool(calls) and not calls[0].training,
                epoch=self._known_of(self._step).epoch,
                batch=self._known_of(self._step).batch,
                gradients=gradients if monitor.due else {},
                gradient_scale=scale or 1.0,
                activations=activations,
            )
        )
        monitor.before_update(_itself, lambda: list(gradients))
        if activations is not None:
            self._has_activations |= bool(activations.outputs)
            if not self._has_activations and monitor.tree.layers:
                self._notes.missing([ACTIVATIONS], _NO_PASS, monitor.tree.root or None, warn=False)

    def _before_clipping(self, clipped: list[Any]) -> None:
        with self._guarded():
            if _internals.is_real_run():
                self._gradients.before_clipping(self._monitor.tree, clipped)

    def _explain_gaps(self) -> None:
        if self._monitor.tree.built and not self._updater.weights:
            self._lacks_optimizer("the optimizer holds none of the model's parameters.", warn=True)

    def _plan(self) -> None:
        if self._updating:
            return
        step = self._counter.next_step(self._updater)
        if step != self._step:
            self._step, self._passes = step, Passes()
        if step is None:
            self._hooks.armed = False
        else:
            self._arm(step, self._counter.last_seen(self._updater))

    def _end(self) -> int:
        gradients = self._gradients.present(self._monitor.tree) if self._monitor.records(GRADIENTS) else {}
        if not _sharding.any_sharded(gradients) and (norms := self._gradients.norms(gradients, 1.0)[0]):
            self._monitor.add_held_gradients(gradients, norms)
        return max(self._session.step, self._updater.done)

    def _watches(self, tree: ModelTree, chain: list[Any]) -> bool:
        same_model = self._hooks.root is tree.all_layers[tree.root] and self._monitor.tree.root == tree.root
        return same_model and self._chain[-1] is chain[-1]


def _is_broken(output: Any) -> bool:
    return _norms.has_flag(output) and not float(_norms.finite_flag(output)) < math.inf

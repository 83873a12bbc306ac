"""Listens to a model's optimizer too, and reports each step to the engine."""

from __future__ import annotations

import functools
import math
from typing import Any

from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS
from tb_layerview._core.observations import Observation
from tb_layerview._measuring.torch_adapter import is_capturing
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_counter import StepCounter, Updater
from tb_layerview._training.step_report import Rate, StepReport
from tb_layerview.torch import _internals, _norms, _sharding
from tb_layerview.torch._gradients import Gradients
from tb_layerview.torch._held_calls import HeldCall
from tb_layerview.torch._inspector import examples_in, settings_of
from tb_layerview.torch._modes import Modes
from tb_layerview.torch._optimizer_hooks import OptimizerHooks, loss_scale
from tb_layerview.torch._passes import Passes
from tb_layerview.torch._second_look import second_look
from tb_layerview.torch._stale import Staleness
from tb_layerview.torch._watcher import Watcher, itself

_NO_PASS = (
    "no module was called with gradients on. If the model was compiled and run before watch, call "
    "torch.compiler.reset() after watch."
)
_CAPTURED = "Updates that a CUDA graph replays are not recorded, since a replay runs no hooks."


class TrainingWatcher(Watcher):
    """Of a model with an optimizer, whose updates end its steps."""

    def follow(self, chain: list[Any], scaler: Any) -> None:
        """`chain` holds the optimizer, and those that it wraps."""
        session, tree = self._session, self._monitor.tree
        self._chain, self._has_activations = chain, False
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
        self._staleness, self._modes = Staleness(), Modes()
        self._removal.enter_context(_internals.BACKWARD.listening(self._around_backward))
        self._hooks.holds_output = scaler is not None or not self._monitor.records(GRADIENTS)

    @property
    def has_updated(self) -> bool:
        return self._updater.has_updated

    def pass_begins(self) -> None:
        if not self._updating:
            super().pass_begins()

    def pass_ends(self, outputs: list[Any], *, training: bool) -> None:
        self._passes.end_pass(outputs, self._gradients.trained(self._monitor.tree).values())

    def input(self, path: str, tensor: Any) -> None:
        if self._monitor.inspects and self._monitor.records(ACTIVATIONS):
            with self._monitor.inspecting():
                self._inspector.add_input(self._monitor.tree, path, tensor, self._hooks.calls)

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
                self._monitor.after_update(itself)
                self._staleness.after_update(self._gradients.trained(self._monitor.tree))
                for peer in self._peers:
                    peer._plan()
        self._session.live.deliver()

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
            self._walk_again()
        gradients = self._gradients.present(monitor.tree) if scale else {}
        norms, unclipped = self._gradients.norms(
            gradients if monitor.records(GRADIENTS) else {}, scale or 1.0
        )
        rate = self._chain[0].param_groups[0].get("lr") if scale else None
        updated = self._updater.has_updated
        activations = self._take_activations(calls)
        sight = self._inspector.sight(calls) if monitor.inspects else None
        self._inspector.clear()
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
                examples=examples_in(calls),
                observations=self._observations(self._step, calls, gradients),
                sight=sight,
                gradients=gradients if monitor.due else {},
                gradient_scale=scale or 1.0,
                activations=activations,
            )
        )
        monitor.before_update(itself, lambda: list(gradients))
        if activations is not None and monitor.records(ACTIVATIONS):
            self._has_activations |= bool(activations.outputs)
            if not self._has_activations and monitor.tree.layers:
                self._notes.missing([ACTIVATIONS], _NO_PASS, monitor.tree.root or None, warn=False)

    def _observations(self, step: int, calls: list[HeldCall], gradients: dict[str, Any]) -> list[Observation]:
        tree = self._monitor.tree
        found: list[Observation] = [*self._staleness.before_update(step)]
        # A loop may evaluate between its forward pass and its update.
        if gradients and not (calls and calls[0].training and not self._hooks.root.training):
            found += self._modes.changes(step, tree, gradients)
        if not self._updater.has_updated:
            with self._monitor.inspecting():
                found.append(settings_of(step, self._chain[-1], tree, self._gradients.trained(tree)))
        return found

    def _around_backward(self, tensors: Any) -> None:
        if self._updating:
            return
        with self._guarded():
            monitor = self._monitor
            self._staleness.around_backward(tensors)
            if tensors is not None and (monitor.inspects or monitor.due):
                with monitor.inspecting(), _internals.outside_modes():
                    on_device = monitor.due or not self._updater.has_updated
                    self._inspector.before_backward(monitor.tree, tensors, on_device=on_device)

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
            self._inspector.clear()
        if step is None:
            self._hooks.armed = False
        else:
            self._arm(step, self._counter.last_seen(self._updater))
            self._monitor.before_step(itself)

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

"""Module hooks, eager or compiled. On a plain step they only hold the inputs, and add no operator."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from tb_layerview._core import paths
from tb_layerview._core.kinds import ACTIVATIONS, DATA
from tb_layerview._measuring.pooling import UNREADABLE
from tb_layerview._session.budget import CHECKS, SNAPSHOTS
from tb_layerview._training.model_tree import ModelTree
from tb_layerview._training.step_monitor import StepMonitor
from tb_layerview.torch import _internals, _patches
from tb_layerview.torch._held_calls import HeldCall
from tb_layerview.torch._masks import CARRIED, Masks, masked_modules, nearest
from tb_layerview.torch._nested import all_tensors, entries_of, named_outputs, outputs_in

_MOST_CALLS = 16
_NO_CALLS = (HeldCall(None, (), {}, False, "cpu"),) * _MOST_CALLS
"""The latest call comes first. With a fixed length and one type, torch.compile has nothing to guard on."""


_local = threading.local()


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """No watcher hears of what this thread runs meanwhile."""
    _local.silent = True
    try:
        yield
    finally:
        _local.silent = False


class Listener(Protocol):
    def is_heard(self) -> bool: ...

    def pass_begins(self) -> None: ...

    def forget_passes(self) -> None:
        """They were another thread's."""

    def pass_ends(self, outputs: list[Any], *, training: bool) -> None: ...

    def output(self, path: str, position: int, tensor: Any, mask: Any, name: str, *, training: bool) -> None:
        """While the hooks are armed, for each tensor that a module returns."""

    def input(self, path: str, tensor: Any) -> None:
        """Before that, outside compiled code, for the first tensor that the module was given."""


class ModuleHooks:
    """A pass is a call of the model with gradients on. Where that is never made, its children's stand in.

    The passes of one thread at a time are heard. Another takes its place between steps, or by updating.
    """

    def __init__(self, monitor: StepMonitor, listener: Listener) -> None:
        self.root = monitor.tree.all_layers[monitor.tree.root]
        self.monitor, self.listener = monitor, listener
        self.armed = False
        """torch.compile guards on this, so it makes two graphs in all."""
        self.in_pass = False
        """Within a pass, parts that run without gradients belong to it too."""
        self.holds_output = False
        self.output: Any = None
        """With `holds_output`, the first tensor that the latest pass returned."""
        self.calls = _NO_CALLS
        self.awaits_pass = False
        """In a backward pass of a step that has had no other. A cached loss runs the model there."""
        self.carried = Masks(self.root, [], CARRIED)
        self._heard = self._updating = threading.current_thread()
        self._first_threads: set[threading.Thread] | None = set()
        """Those that have called the model, until its first update."""
        self._layers: dict[str, Any] = {}
        self._taps: list[_Tap] = []
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(_patches.copies_without_hooks())
        self._patches.enter_context(_patches.refusing_hooks(self._detached))
        self.follow()

    def follow(self) -> None:
        """After a walk: the model may have been moved, or have other layers."""
        tree, kinds = self.monitor.tree, self.monitor.kinds
        self._modules = list(map(id, self.root.modules()))
        self.parameters = {
            path: x
            for path, x in tree.all_weights.items()
            if isinstance(x, nn.Parameter) or (x.is_leaf and x.requires_grad)
        }
        self.devices = list(dict.fromkeys(weight.device for weight in tree.all_weights.values()))
        types = [device.type for device in self.devices if torch.amp.is_autocast_available(device.type)]
        self.device_type = next((each for each in types if each != "cpu"), "cpu")
        if [(p, id(m)) for p, m in tree.all_layers.items()] != [(p, id(m)) for p, m in self._layers.items()]:
            self._detach()
            self._layers, self.masks = tree.all_layers, masked_modules(tree) if ACTIVATIONS in kinds else {}
            self._entries = [_Entry(self, module, path) for path, module in _entry_points(tree, tree.root)]
            tapped = ({tree.root: self.root} if DATA in kinds else {}) | (
                tree.layers if ACTIVATIONS in kinds else {}
            )
            self._taps = [_Tap(self, m, p) for p, m in tapped.items() if not _internals.is_loss(m)]
            self._attach()

    def are_current(self) -> bool:
        return self._modules == list(map(id, self.root.modules()))

    def hears_this_thread(self) -> bool:
        here = threading.current_thread() is self._heard
        return here and not getattr(_local, "silent", False) and self.listener.is_heard()

    def trains_in_this_thread(self) -> bool:
        """Only then are gradients read. PyTorch crashes if one thread reads one while another sets it."""
        return self.hears_this_thread() and self.is_updating_thread()

    def is_updating_thread(self) -> bool:
        return (self._first_threads or {self._updating}) == {threading.current_thread()}

    def may_begin_pass(self) -> bool:
        """The thread that made the latest update comes first."""
        here, idle = threading.current_thread(), self.calls[0].path is None or not self._heard.is_alive()
        if self._first_threads is not None and here not in self._first_threads:
            self._first_threads.add(here)
        if here is not self._heard and (idle or here is self._updating) and self.listener.is_heard():
            self._hear(here)
        return self.hears_this_thread()

    def belong_to_this_thread(self) -> bool:
        """At an update. Whether the step's passes were missed, since another thread's were heard."""
        here = self._updating = threading.current_thread()
        self._first_threads = None
        return here is not self._heard and self._hear(here)

    def during_backward(self, begins: bool) -> None:
        self.awaits_pass = begins and all(call.in_backward for call in self.calls if call.path is not None)

    def scripted(self) -> list[str]:
        """The paths of the modules that take no hooks."""
        return [tap.path for tap in self._taps if isinstance(tap.module, torch.jit.ScriptModule)]

    def take_calls(self) -> tuple[list[HeldCall], Any]:
        """The calls since this was last asked, oldest first, and the held output.

        Those in evaluation mode count only if there is none in training mode.
        """
        calls = [call for call in reversed(self.calls) if call.path is not None]
        output, self.output, self.calls = self.output, None, _NO_CALLS
        for masks in (*self.masks.values(), self.carried):
            masks.clear()
        self.in_pass = False  # Compiled code that raises has not reset it.
        return [call for call in calls if call.training] or calls, output

    def remove(self) -> None:
        with self._patches:
            self._detach()
            self._layers = {}
            self.take_calls()

    def _hear(self, thread: threading.Thread) -> bool:
        self._heard = thread
        self.take_calls()
        self.listener.forget_passes()
        return True

    def _attach(self) -> None:
        def add(hook: _Hook, **options: bool) -> None:
            if not isinstance(hook.module, torch.jit.ScriptModule):
                _internals.add_hook(hook.module, hook, **options)

        taps = {tap.path: tap for tap in self._taps}
        for tap in self._taps:
            add(tap, before=False)
        for path, module in self._layers.items():
            if path in self.masks or (path in taps and _may_take_a_dictionary(module)):
                add(_Arguments(self, module, path, taps.get(path)), before=True, with_kwargs=True)
        for entry in self._entries:
            # The user's own hooks may change the inputs, and will again in a repeat.
            add(entry, before=True, with_kwargs=True, prepend=True)
        add(_Exit(self, self.root), before=False, always_call=True)

    def _detach(self) -> None:
        """Fusing and quantizing move hooks to other modules."""
        for module in (*self._layers.values(), *self.root.modules()):
            _internals.remove_hooks(module, lambda hook: hook.hooks is self)

    @contextlib.contextmanager
    def _detached(self) -> Iterator[None]:
        self._detach()
        try:
            yield
        finally:
            if self._layers:
                self._detach()  # An inner call may have put them back.
                self._attach()


def _may_take_a_dictionary(module: Any) -> bool:
    return isinstance(module, (nn.Sequential, nn.Identity)) or not type(module).__module__.startswith(
        "torch.nn."
    )


def _entry_points(tree: ModelTree, root: str) -> list[tuple[str, Any]]:
    """The model, and the modules that a loop may call in its place: its children, also in lists."""
    found, open_ = [(root, tree.all_layers[root])], {root}
    for path, module in tree.all_layers.items():
        if path != root and paths.parent(path) in open_:
            if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
                open_.add(path)
            else:
                found.append((path, module))
    return found


class _Hook(_internals.Hook):
    """On any other module than its own it does nothing, however it is called there."""

    def __init__(self, hooks: ModuleHooks, module: Any, path: str = "") -> None:
        self.hooks, self.module, self.path = hooks, module, path


class _Entry(_Hook):
    def __call__(self, module: Any, args: Any, kwargs: Any = None) -> None:
        hooks = self.hooks
        if module is not self.module or not torch.is_grad_enabled():
            return
        if not torch.compiler.is_compiling():
            if module is hooks.root or not hooks.in_pass:
                _eagerly(hooks, _enter, self, args, kwargs or {})
        elif module is hooks.root and not hooks.in_pass and _may_keep_state():
            hooks.in_pass = True
            call = HeldCall(self.path, args, kwargs, module.training, hooks.device_type)
            hooks.calls = (call, *hooks.calls[:-1])


class _Exit(_Hook):
    def __call__(self, module: Any, args: Any, output: Any) -> None:
        hooks = self.hooks
        if module is not hooks.root or not hooks.in_pass:
            return
        if not torch.compiler.is_compiling():
            _eagerly(hooks, _leave, hooks, output)
        elif _internals.may_change_objects():
            hooks.in_pass = False
            if hooks.holds_output:
                hooks.output = outputs_in(output)[:1]


class _Arguments(_Hook):
    """Takes the masks that a module is given, and what its dictionaries held before it ran."""

    def __init__(self, hooks: ModuleHooks, module: Any, path: str, tap: _Tap | None) -> None:
        super().__init__(hooks, module, path)
        self.tap, self.masks = tap, hooks.masks.get(path)

    def __call__(self, module: Any, args: Any, kwargs: Any = None) -> None:
        hooks = self.hooks
        if not hooks.armed or module is not self.module or not (hooks.in_pass or torch.is_grad_enabled()):
            return
        if not torch.compiler.is_compiling():
            _eagerly(hooks, self.take, args, kwargs or {})
        elif _may_keep_state():
            self.take(args, kwargs)

    def take(self, args: Any, kwargs: Any) -> None:
        if self.masks is not None:
            self.masks.take(args, kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, Mapping) and CARRIED in value:
                self.hooks.carried.take((), value)
        if self.tap is not None and (given := entries_of(args, kwargs)):
            self.tap.given = given


class _Tap(_Hook):
    def __init__(self, hooks: ModuleHooks, module: Any, path: str) -> None:
        super().__init__(hooks, module, path)
        self.own_masks = nearest(hooks.masks, path)
        self.given: list[tuple[Any, int]] = []
        number = next(_numbers)
        _taps[number] = self
        # As a tensor it is an input of the graph, so blocks that are compiled alike share one.
        self.number = torch.tensor(number, device="cpu")

    def __call__(self, module: Any, args: Any, output: Any) -> None:
        hooks = self.hooks
        if not hooks.armed or module is not self.module or not (hooks.in_pass or torch.is_grad_enabled()):
            return
        if not torch.compiler.is_compiling():
            _eagerly(hooks, _show_all, self, args, output)
        elif not _is_exporting():
            # An operator of our own stays in the graph, so nothing breaks it.
            mask = self.masks().of(args)
            for position, (name, tensor) in enumerate(self.outputs(output)):
                _OBSERVE(tensor.detach(), self.number, position, mask, name)

    def masks(self) -> Masks:
        """A module whose `forward` is called directly runs no hook, and so takes no mask of its own."""
        return self.own_masks if self.own_masks and self.own_masks.is_taken else self.hooks.carried

    def outputs(self, output: Any) -> list[tuple[str, Any]]:
        found = named_outputs(output, "", self.given)
        if self.given and (not torch.compiler.is_compiling() or _may_keep_state()):
            self.given = []
        return found


def _may_keep_state() -> bool:
    return not _is_exporting() and _internals.may_change_objects()


def _is_exporting() -> bool:
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(hooks: ModuleHooks, work: Callable[..., None], *arguments: Any) -> None:
    """The one way from a hook to the rest. Checkpointing runs modules again in the backward pass."""
    if not _internals.is_real_run():
        return
    if in_backward := _internals.backward_pass() >= 0:
        heard = hooks.awaits_pass and (
            hooks.in_pass or (work is _enter and arguments[0].module is hooks.root)
        )
    else:
        heard = not getattr(_local, "silent", False) if work is _enter else hooks.hears_this_thread()
    if heard:
        cost = SNAPSHOTS if hooks.armed and work is not _enter else CHECKS
        # Which thread is heard is settled under the monitor's lock.
        with hooks.monitor.guarded(cost), _internals.outside_modes(), torch.no_grad():
            if in_backward or (hooks.may_begin_pass() if work is _enter else hooks.hears_this_thread()):
                work(*arguments)


def _enter(entry: _Entry, args: Any, kwargs: Any) -> None:
    hooks, module = entry.hooks, entry.module
    if hooks.in_pass or any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values())):
        return
    hooks.listener.pass_begins()
    call = HeldCall(entry.path, args, kwargs, module.training or hooks.root.training, hooks.device_type)
    call.note_state(hooks.devices)
    hooks.calls, hooks.in_pass = (call, *hooks.calls[:-1]), module is hooks.root


def _leave(hooks: ModuleHooks, output: Any) -> None:
    hooks.in_pass = False
    if hooks.holds_output:
        hooks.output = outputs_in(output)[:1]
    if hooks.armed:
        hooks.listener.pass_ends(list(all_tensors(output)), training=hooks.root.training)


def _show_all(tap: _Tap, args: Any, output: Any) -> None:
    if args and isinstance(args[0], torch.Tensor):
        tap.hooks.listener.input(tap.path, args[0])
    mask = tap.masks().of(args)
    for position, (name, tensor) in enumerate(tap.outputs(output)):
        _show(tap, tensor, position, mask, name)


def _show(tap: _Tap, tensor: Any, position: int, mask: Any, name: str) -> None:
    hooks = tap.hooks
    with hooks.monitor.notes.guard(UNREADABLE, tap.path):
        training = tap.module.training or hooks.root.training
        visible = (tap.own_masks or hooks.carried).visible(mask, tensor)
        if hooks.armed:
            hooks.listener.output(tap.path, position, tensor, visible, name, training=training)


def _observe(tensor: Any, number: Any, position: int, mask: Any, name: str) -> None:
    """Runs inside a compiled graph."""
    if tap := _taps.get(int(number)):
        _eagerly(tap.hooks, _show, tap, tensor, position, mask, name)


_numbers = itertools.count()
_taps: weakref.WeakValueDictionary[int, _Tap] = weakref.WeakValueDictionary()
for _hook in (_Tap, _Arguments, _Entry, _Exit):
    _internals.compile_only_inline(_hook.__call__)

_library = torch.library.Library("tb_layerview", "DEF")
_library.define(
    "observe(Tensor tensor, Tensor number, int position, Tensor? mask, str name) -> ()",
    # The replay of a CUDA graph would skip it.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
_library.impl("observe", torch.compiler.disable(_observe), "CompositeExplicitAutograd")
torch.library.register_fake("tb_layerview::observe", lambda *arguments: None, lib=_library)
_OBSERVE = torch.fx.node.has_side_effect(torch.ops.tb_layerview.observe.default)

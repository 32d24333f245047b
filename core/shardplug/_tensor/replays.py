"""Repeating a decision about a call, for later calls with the same layouts and arguments.

An implementation that decides from metadata alone may have an attribute `replay(args, kwargs)`. It
returns a Runner, None if there is none, or NotImplemented to be asked again. Dispatch sends later
calls with the same key straight to the Runner, with dispatch off. With the attribute
`ignores_numbers`, calls that differ only in ints and floats have one key. The rules do all this.
Hand-written implementations always run in full.
"""

import contextlib
import inspect
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._layout.caches import remember
from shardplug._layout.layout import Layout
from shardplug._layout.split import Interned
from shardplug._tensor import guards
from shardplug._tensor.calls import Args, Kwargs, written, written_places
from shardplug._tensor.operands import Watcher
from shardplug._tensor.sharded import ShardedTensor, group_in, tag

Runner = Callable[[Args, Kwargs], Any]


class Direct(NamedTuple):
    """A Runner that only runs an op on the local tensors and tags its result."""

    op: Callable[..., Any]
    fixed: Args | None
    """What to pass after the first argument, in place of the call's other arguments."""
    layout: Layout | None
    verify: bool
    """Whether the result may not be contiguous, or may have a shape that depends on data."""
    finish: Callable[[Any, Args, Kwargs], Any]
    """Takes any result that is not one new tensor which `layout` fits."""
    when_tracking: Runner | None = None
    """Takes the whole call instead while autograd is at work."""
    plan: Any = None
    """The rule's plan that it is short for, if there is one."""

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        if self.when_tracking and _torch.tracking():
            return self.when_tracking(args, kwargs)
        out = self.op(*args, **kwargs) if self.fixed is None else self.op(args[0], *self.fixed)
        layout = self.layout if type(out) is Tensor else None
        if layout and (
            not self.verify or (out.is_contiguous() and out.shape == layout.local_shape)
        ):
            return tag(out, layout)
        return self.finish(out, args, kwargs)


class _Learnt(NamedTuple):
    runners: dict[Any, Runner | list[Any] | None]
    """A list is a Watcher, the Runner to call after it, and the Watcher's count of ops to skip."""
    numbers: bool
    """Whether the values of ints and floats are part of a key."""


_learnt: dict[Any, _Learnt] = {}
forget = _learnt.clear


def learn(
    func: Any, implementation: Any, args: Args, kwargs: Kwargs, watch: Watcher | None
) -> None:
    """Ask an implementation of `func` for a shorter way to serve calls like this one."""
    if func not in _learnt:
        _learnt[func] = _Learnt({}, not getattr(implementation, "ignores_numbers", False))
    runners, numbers = _learnt[func]
    with _torch.as_local():
        key = call_key(args, kwargs, numbers)
    if key in runners or (run := implementation.replay(args, kwargs)) is NotImplemented:
        return
    may_write = written_places(func) or kwargs.get("inplace", False) is not False
    run = _noting_writes(func, run) if run and may_write else run
    remember(runners, key, [watch, run, vars(watch)["skip"]] if run and watch else run)


def _noting_writes(func: Any, run: Runner) -> Runner:
    def noting(args: Args, kwargs: Kwargs) -> Any:
        result = run(args, kwargs)
        if guards.watching:
            guards.note_writes(written(func, args, kwargs))
        return result

    return noting


def _failed(error: Exception, args: Args, kwargs: Kwargs) -> None:
    if group := group_in((args, kwargs), None):
        group.health.record(error)


def _key(value: Any, numbers: bool = True) -> Any:
    kind = type(value)
    if isinstance(value, ShardedTensor):
        return kind, value._layout, value.dtype
    if kind in (int, float):
        return kind, numbers and value
    if isinstance(value, Tensor):
        if value.is_nested:  # it has no shape, and no rule takes it
            return kind
        strides = value.stride() if value.layout is torch.strided else value.layout
        return kind, value.shape, strides, value.dtype
    if kind is slice:
        return kind, _key((value.start, value.stop, value.step))
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return kind, *[_key(item, numbers) for item in items]
    # With its class, since True equals 1, yet `std(x, True)` and `std(x, 1)` are different calls.
    return kind, value if _is_constant(value) else object()


def _is_constant(value: Any) -> bool:
    """Whether equal keys mean equal contents. Most objects keep their hash when they change."""
    kind: Any = type(value)
    if kind.__hash__ is not object.__hash__:
        return isinstance(value, Hashable)
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return not has_state or inspect.isroutine(value) or isinstance(value, type | Interned)


def _call_key(args: Args, kwargs: Kwargs, numbers: bool) -> Any:
    """All that a decision may depend on, and no tensor's data. Dispatch must be off."""
    return *[_key(value, numbers) for value in args], _key(kwargs, numbers) if kwargs else None


def _replay(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result from the call's Runner. NotImplemented if it has none, or a mode must hear it."""
    if func not in _learnt or not _torch.dispatching() or _torch.has_modes():
        return NotImplemented
    runners, numbers = _learnt[func]
    try:
        with _torch.as_local():
            run = runners.get(_call_key(args, kwargs, numbers))
            if isinstance(run, list):
                watch, run, _ = run
                watch(args, kwargs)
            return NotImplemented if run is None else run(args, kwargs)
    except Exception as error:
        _failed(error, args, kwargs)
        raise


call_key, replay = _call_key, _replay
with contextlib.suppress(ModuleNotFoundError):  # there was no compiler
    _native = import_module("shardplug._tensor._native")
    # One context serves all calls and threads, as it is only entered with dispatch on.
    _context, _base = _torch.as_local(), _torch.TensorBase
    _native.configure(
        *(ShardedTensor, Tensor, torch.nn.Parameter),
        *(_base.dtype, _base.shape, _base.layout, _base.stride, _base.is_contiguous),
        *(_torch.dispatching, _torch.has_modes, _torch.tracking),
        *(_context.__enter__, _context.__exit__, _learnt, _key, _failed),
    )
    call_key, replay = _native.call_key, _native.replay

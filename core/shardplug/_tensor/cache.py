"""The cache of decisions, and the fast path that serves a repeated call straight from it.

`csrc/cache.c` has `call_key` and `repeat` in C, which is used wherever it was built.
"""

import contextlib
import inspect
from collections.abc import Hashable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import report_error
from shardplug._collectives.group import observers
from shardplug._layout.caches import remember
from shardplug._layout.split import Interned
from shardplug._tensor import guards
from shardplug._tensor.calls import Args, Kwargs, written_places
from shardplug._tensor.operands import Watchers
from shardplug._tensor.sharded import ShardedTensor, groups_of


class _Repeat(NamedTuple):
    """What dispatch does for a call that it has seen before. The C code reads these by position."""

    runner: Any
    watcher: Watchers | None
    skip: list[int] | None
    """The watcher's countdown. The C code runs it down itself, which saves a Python call."""
    may_write: bool


# A key starts with a Rule, for that rule's Runner, or with a torch function, for a `_Repeat`.
_cache: dict[Any, Any] = {}
# The torch functions that may have a `_Repeat`, each with the `numbers` that its keys are made by.
_repeated: dict[Any, bool] = {}


def runner_for(rule: Any, args: Args, kwargs: Kwargs) -> Any:
    """The rule's Runner for calls like this one, which it prepares only the first time."""
    with _torch.as_local():
        key = call_key(rule, args, kwargs, rule.reads_numbers)
    runner = _cache.get(key, NotImplemented)
    if runner is not NotImplemented:
        return runner
    # Selective checkpointing expects the same ops when it recomputes, and these run only once.
    with _torch.without_dispatch_modes():
        return remember(_cache, key, rule.prepare(args, kwargs))


def allow_repeats(
    func: Any, args: Args, kwargs: Kwargs, rule: Any, runner: Any, watcher: Watchers | None
) -> None:
    """Let `repeat` send later calls like this one to the rule's Runner."""
    _repeated[func] = rule.reads_numbers
    with _torch.as_local():
        key = call_key(func, args, kwargs, rule.reads_numbers)
    if key not in _cache:
        may_write = bool(written_places(func) or kwargs.get("inplace", False) is not False)
        skip = watcher.skip if watcher else None
        remember(_cache, key, _Repeat(runner, watcher, skip, may_write))


def stop_repeats(func: Any) -> None:
    """Send the next call of `func` through dispatch, which may allow repeats again."""
    _repeated.pop(func, None)


def clear() -> None:
    """Forget every decision, since another implementation may now come first."""
    _cache.clear()
    _repeated.clear()


def is_observed() -> bool:
    """Whether an Observer wants to hear of every call."""
    return any(observer._hears_calls for observer in observers)


def may_skip_dispatch() -> bool:
    """Whether dispatch is on, and no mode or observer must hear the call."""
    heard = _torch.has_function_modes() or (observers and is_observed())
    return _torch.dispatching() and not heard


def _repeat(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The call's result, or NotImplemented if it is new or must go through dispatch."""
    if func not in _repeated or not may_skip_dispatch():
        return NotImplemented
    try:
        with _torch.as_local():
            found = _cache.get(_call_key(func, args, kwargs, _repeated[func]))
            if found is None:
                return NotImplemented
            if found.watcher:
                found.watcher(args, kwargs)
            result = found.runner.run(args, kwargs)
            if found.may_write:
                guards.note_writes(func, args, kwargs)
            return result
    except Exception as error:
        _report(error, args, kwargs)
        raise


def _report(error: Exception, args: Args, kwargs: Kwargs) -> None:
    report_error(groups_of(args, kwargs), error)


def _call_key(owner: Any, args: Args, kwargs: Kwargs, numbers: bool) -> Any:
    """A key that is equal for calls which get the same decision. Dispatch must be off.

    Without `numbers`, the values of ints and floats are left out, so `x * 2` and `x * 3` share one.
    """
    return owner, *[_value_key(value, numbers) for value in (*args, kwargs or None)]


def _value_key(value: Any, numbers: bool = True) -> Any:
    """All that a decision may know of one argument. That never includes a tensor's values."""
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
        return kind, _value_key((value.start, value.stop, value.step))
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return kind, *[_value_key(item, numbers) for item in items]
    # The class is part of the key, since True equals 1, yet `std(x, True)` is not `std(x, 1)`.
    return kind, value if _is_constant(value) else object()


def _is_constant(value: Any) -> bool:
    """Whether a value can be part of a key. Most objects keep their hash when they change."""
    kind: Any = type(value)
    if kind.__hash__ is not object.__hash__:
        return isinstance(value, Hashable)
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return not has_state or inspect.isroutine(value) or isinstance(value, type | Interned)


call_key, repeat = _call_key, _repeat
with contextlib.suppress(ModuleNotFoundError):  # it was installed without a C compiler
    _native = import_module("shardplug._tensor._native")
    # One context serves all calls and threads, as it is only entered with dispatch on.
    _context, _base = _torch.as_local(), _torch.TensorBase
    _native.configure(
        *(ShardedTensor, Tensor, torch.nn.Parameter),
        *(_base.dtype, _base.shape, _base.layout, _base.stride, _base.is_contiguous),
        *(_torch.dispatching, _torch.has_function_modes, _torch.autograd_is_on),
        *(_context.__enter__, _context.__exit__, _cache, _repeated, observers, is_observed),
        *(_value_key, guards.note_writes, _report),
    )
    call_key, repeat = _native.call_key, _native.repeat

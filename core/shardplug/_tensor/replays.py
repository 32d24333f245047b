"""Repeating a decision about a call, for later calls with the same layouts and arguments.

An implementation that decides from metadata alone may have an attribute `replay(args, kwargs)`. It
returns a Runner, None if there is none, or NotImplemented to be asked again. Dispatch sends later
calls with the same key straight to the Runner, with dispatch off. The rules do this; hand-written
implementations always run in full.
"""

import contextlib
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._tensor.sharded import ShardedTensor, tag

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Runner = Callable[[Args, Kwargs], Any]

MAX_KEYS = 4096


class Direct(NamedTuple):
    """A Runner that only runs an op on the local tensors and tags its result."""

    op: Callable[..., Any]
    fixed: Args | None
    """What to pass after the first argument, in place of the call's other arguments."""
    layout: Layout | None
    if_contiguous: bool
    """Whether `layout` fits only a result that came out contiguous."""
    finish: Callable[[Any, Args, Kwargs], Any]
    """Takes any result that is not one new tensor which `layout` fits."""
    when_tracking: Runner | None = None
    """Takes the whole call instead while autograd is at work."""

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        if self.when_tracking and _is_tracking():
            return self.when_tracking(args, kwargs)
        out = self.op(*args, **kwargs) if self.fixed is None else self.op(args[0], *self.fixed)
        if self.layout and type(out) is Tensor and (not self.if_contiguous or out.is_contiguous()):
            return tag(out, self.layout)
        return self.finish(out, args, kwargs)


def _is_tracking() -> bool:
    return torch.is_grad_enabled() or _torch.transforming()


def _key(value: Any, numbers: bool = True) -> Any:
    kind = type(value)
    if isinstance(value, ShardedTensor):
        return kind, value._layout, value.dtype
    if kind in (int, float, bool):
        # True equals 1, yet `std(x, True)` and `std(x, 1)` are different calls.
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
    return kind, value if isinstance(value, Hashable) else object()


def _call_key(args: Args, kwargs: Kwargs, numbers: bool) -> Any:
    """All that a decision may depend on, and no tensor's data. Dispatch must be off.

    Without `numbers`, calls that differ only in Python numbers have one key.
    """
    return *[_key(value, numbers) for value in args], _key(kwargs, numbers) if kwargs else None


def _replay(runners: dict[Any, Runner | None], args: Args, kwargs: Kwargs, numbers: bool) -> Any:
    """The result from the call's Runner, or NotImplemented if it has none."""
    with _torch.as_local():
        run = runners.get(_call_key(args, kwargs, numbers))
        return NotImplemented if run is None else run(args, kwargs)


call_key, replay = _call_key, _replay
with contextlib.suppress(ModuleNotFoundError):  # there was no compiler
    _native = import_module("shardplug._tensor._native")
    _dtype = _torch.TensorBase.dtype.__get__
    _types = ShardedTensor, Tensor, torch.nn.Parameter
    _native.configure(*_types, _dtype, _torch.as_local, _is_tracking, _key)
    call_key, replay = _native.call_key, _native.replay

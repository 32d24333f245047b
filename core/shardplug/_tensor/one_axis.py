"""Serving a call on a mesh by an implementation that knows only one axis."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch, settings
from shardplug._collectives.group import Group
from shardplug._drift.checks import this_thread
from shardplug._plugins.spellings import op_name
from shardplug._tensor import guards
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.partial import reduced
from shardplug._tensor.sharded import ShardedTensor, groups_of, layout_of, to_local, unshard
from shardplug.errors import FallbackWarning, UnsupportedOpError

Serve = Callable[[Args, Kwargs, Group], Any]


def on_one_axis(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, made to gather all axes but one of its operands first, with a `FallbackWarning`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = reduced((args, kwargs))
        if len(groups_of(args, kwargs)) < 2:
            return op(*args, **kwargs)
        return serve_gathered(op, lambda args, kwargs, _: op(*args, **kwargs), args, kwargs)

    return call


def serve_gathered(op: Any, serve: Serve, args: Args, kwargs: Kwargs) -> Any:
    """Gather all axes but one, and `serve` the call. Writes and views reach the operands."""
    name = op_name(op)
    sharded = {id(x): x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor)}

    def cost(axis: Group) -> tuple[bool, int]:
        moved = [x for x in sharded.values() if x._layout.groups != (axis,)]
        is_fixed = any(x._layout.roles.get(axis) == "compute" for x in sharded.values())
        sizes = (x.nbytes // (axis.size if axis in x._layout.groups else 1) for x in moved)
        return not is_fixed, sum(sizes)

    kept = min(groups_of(args, kwargs), key=cost)
    _announce(name, "no implementation for a mesh", "to leave one axis", cost(kept)[1])
    if this_thread.running and hasattr(call := this_thread.running[-1], "fell_back"):
        call.fell_back = True
    copies = {key: _Copy(x, kept) for key, x in sharded.items() if x._layout.groups != (kept,)}
    outputs = set(map(id, written(op, args, kwargs)))
    args, kwargs = map_tensors(
        lambda x: copies[id(x)].copy if id(x) in copies else x, (args, kwargs)
    )
    result = serve(args, kwargs, kept)
    if result is NotImplemented:
        return result
    for copy in copies.values():
        copy.check(name)
    for key, copy in copies.items():
        if key in outputs or copy.was_written():
            copy.write_back()

    def returned(out: Tensor) -> Tensor:
        for copy in copies.values():
            with _torch.as_local():
                is_alias = out.layout is torch.strided and _torch.shares_storage(out, copy.copy)
            if is_alias:
                return copy.source if out is copy.copy else copy.guard(out, name)
        return out

    return map_tensors(returned, result)


class _Copy:
    """An operand, gathered over all axes but one."""

    def __init__(self, source: ShardedTensor, kept: Group) -> None:
        self.source = source
        tracked = torch.is_grad_enabled()
        # Outside inference mode, so that writes to it are counted.
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            self.copy = unshard(source, *(x for x in source._layout.groups if x is not kept))
        self.form, self.history = self._form(), self._history()

    def _form(self) -> Any:
        with _torch.as_local():
            return layout_of(self.copy) or (self.copy.shape, self.copy.stride())

    def _history(self) -> tuple[Any, Any]:
        with _torch.as_local():
            return _torch.version(self.copy), self.copy.grad_fn

    def check(self, name: str) -> None:
        if self._form() != self.form:
            raise UnsupportedOpError(
                f"{name} changes a tensor's shape in place, and has no implementation for a mesh. "
                "Use an op that returns a new tensor"
            )

    def was_written(self) -> bool:
        return self._history()[0] != self.history[0]

    def write_back(self) -> None:
        # A write that autograd did not follow, as under no_grad, must not be followed here.
        tracked = self._history()[1] is not self.history[1]
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            self._store(self.copy)

    def _store(self, copy: Tensor) -> None:
        local = to_local(copy, self.source._layout)
        with _torch.as_local():
            self.source.copy_(local)

    def guard(self, view: Tensor, name: str) -> Tensor:
        """Let a view of the copy stand for one of the operand."""
        if not isinstance(view, ShardedTensor) or not isinstance(self.copy, ShardedTensor):
            raise UnsupportedOpError(
                f"{name} gives a view, and has no implementation for a mesh. Gather the other "
                "axes first, with unshard(x, group)"
            )
        guarded: Any = guards.guarded_copy(self.copy, self.source, name, self._store_all)
        return guards.guard_views(view, guarded)

    def _store_all(self, copy: Tensor) -> None:
        self.source.copy_(copy)  # through dispatch, as the operand may be guarded too


def announce_fallback(name: str, nbytes: int) -> None:
    """Warn, once for each op, that it gathers its operands. Raise if the settings forbid that."""
    _announce(name, "no sharded implementation for these arguments", "and runs it whole", nbytes)


def _announce(name: str, lack: str, purpose: str, nbytes: int) -> None:
    problem = f"{name} has {lack}"
    remedy = "Call it on full_tensor(x) yourself, or register one with @sharded_op"
    if settings.fallback() == "error":
        raise UnsupportedOpError(f"{problem}, and SHARDPLUG_FALLBACK is 'error'. {remedy}")
    if nbytes > settings.gather_limit():
        raise UnsupportedOpError(
            f"{problem}, and gathering {nbytes:,} bytes on every rank is more than "
            f"SHARDPLUG_GATHER_LIMIT ({settings.gather_limit():,.0f}). {remedy}"
        )
    if name not in FallbackWarning.issued:
        message = f"{problem}, so every rank gathers {nbytes:,} bytes {purpose}"
        warnings.warn(message, FallbackWarning, stacklevel=_levels_to_user())
        FallbackWarning.issued.add(name)


def _levels_to_user() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("shardplug", "torch.")):
        level, frame = level + 1, frame.f_back
    return level

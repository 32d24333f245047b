"""Serving a call on a mesh by an implementation that knows only one axis."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from shardplug import settings
from shardplug._collectives.group import Group
from shardplug._drift.checks import this_thread
from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, Kwargs, tensors_in
from shardplug._tensor.gathered import run_gathered
from shardplug._tensor.partial import reduced
from shardplug._tensor.sharded import ShardedTensor, groups_of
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
    return run_gathered(op, lambda *args, **kwargs: serve(args, kwargs, kept), args, kwargs, kept)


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

"""`sharded_op`, which only marks a function. Registration validates it."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from shardplug._layout.specs import ShardingSpec

_F = TypeVar("_F", bound=Callable[..., Any])
_MARKS = "_shardplug_marks"


@dataclass(frozen=True, eq=False)
class Mark:
    """The arguments and the place of one use of `sharded_op`. It is also the decorator."""

    op: Any
    spec: type[ShardingSpec] | None
    priority: int
    signature: inspect.Signature | Callable[..., Any] | None
    module: str
    where: str
    mesh: bool = False

    def __call__(self, function: _F) -> _F:
        if not callable(function) and not isinstance(function, classmethod):
            raise TypeError(f"{self.where}: sharded_op marks a function, not {function!r}")
        marks = (*marks_of(function), self)
        try:
            setattr(_unwrapped(function), _MARKS, marks)
        except (AttributeError, TypeError):  # builtins and bound methods take no attributes
            function = cast(_F, functools.partial(function))
            setattr(function, _MARKS, (self,))
        return function


def sharded_op(
    op: Any,
    *,
    spec: type[ShardingSpec] | None = None,
    priority: int = 0,
    signature: inspect.Signature | Callable[..., Any] | None = None,
    mesh: bool = False,
) -> Callable[[_F], _F]:
    """Mark a function as a plugin's implementation of `op`, in all of the op's spellings.

    The function takes `(types, args, kwargs, process_group)` or the op's own parameters, and may
    return `NotImplemented` to pass a call on. `spec` narrows it to tensors with that class of spec.
    The highest `priority` is tried first. `signature`, a function or an `inspect.Signature`, states
    the op's parameters where torch does not. With `mesh`, it gets operands that have several axes,
    and a tuple of process groups for them. Without it, all axes but one are gathered first.
    """
    frame = sys._getframe(1)
    # A rule calls this on the plugin's behalf, and the plugin's line is the one worth reporting.
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shardplug."):
        frame = frame.f_back
    where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return Mark(
        op, spec, priority, signature, frame.f_globals.get("__name__", ""), where, bool(mesh)
    )


def marks_of(value: object) -> tuple[Mark, ...]:
    """The marks on any object, found without running its code, which could start a lazy import."""
    value = _unwrapped(value)
    if type(value) is types.MethodType:
        value = value.__func__
    try:
        return object.__getattribute__(value, "__dict__").get(_MARKS, ())
    except AttributeError:
        return ()


def _unwrapped(value: object) -> object:
    return value.__func__ if type(value) in (staticmethod, classmethod) else value  # type: ignore[attr-defined]

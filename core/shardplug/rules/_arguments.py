"""Gives a call's arguments their names, for builtins too, which `inspect` cannot read."""

from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._plugins import schemas
from shardplug._plugins.schemas import POSITIONAL, VARIADIC, Overload


def named_arguments(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments by name, in order and with defaults, for each overload that the call fits."""
    for parameters in _overloads(op):
        positional = [p.name for p in parameters if p.kind in POSITIONAL]
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        named = {p.name: given.get(p.name, p.default) for p in parameters}
        fits = len(given) == len(args) + len(kwargs) and given.keys() <= named.keys()
        if fits and all(_has_type(named[p.name], p.type) for p in parameters):
            yield named


def parameter_names(op: Callable[..., Any]) -> set[str]:
    """The names in any overload."""
    return {parameter.name for parameters in _overloads(op) for parameter in parameters}


def _has_type(value: Any, kind: str) -> bool:
    if value is Parameter.empty:
        return False
    if kind == "bool":
        return isinstance(value, bool)
    if kind.replace("Optional[", "").startswith(("int", "List[int]")):
        return not isinstance(value, bool | Tensor | str | float)
    return kind != "Tensor" or isinstance(value, Tensor)


def _overloads(op: Callable[..., Any]) -> Iterator[Overload]:
    """The parameters that a caller can name. A builtin's `self` is called `input` in Python."""
    for overload in schemas.overloads(op):
        named = [p for p in overload if p.kind not in VARIADIC]
        if _torch.is_builtin(op):
            named = [p._replace(name="input") if p.name == "self" else p for p in named]
        yield named

"""Naming a call's arguments, for builtins too, which `inspect` cannot read."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from shardplug import _torch


class _Parameter(NamedTuple):
    name: str
    default: Any
    positional: bool
    type: str


def named_arguments(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments by name, in order and with defaults, for each overload that the call fits."""
    for parameters in _overloads(op):
        positional = [p.name for p in parameters if p.positional]
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        named = {p.name: given.get(p.name, p.default) for p in parameters}
        fits = len(given) == len(args) + len(kwargs) and given.keys() <= named.keys()
        if fits and all(_has_type(named[p.name], p.type) for p in parameters):
            yield named


def parameter_names(op: Callable[..., Any]) -> set[str]:
    """The names in any overload."""
    return {parameter.name for parameters in _overloads(op) for parameter in parameters}


def _has_type(value: Any, kind: str) -> bool:
    if value is inspect.Parameter.empty:
        return False
    if kind == "bool":
        return isinstance(value, bool)
    if kind.replace("Optional[", "").startswith(("int", "List[int]")):
        return not isinstance(value, bool | Tensor | str | float)
    return kind != "Tensor" or isinstance(value, Tensor)


@functools.cache
def _overloads(op: Callable[..., Any]) -> list[list[_Parameter]]:
    if schemas := _torch.schemas(op):
        first = "self" if _torch.is_library_op(op) else "input"
        return [
            [
                _Parameter(
                    first if arg.name == "self" else arg.name,
                    arg.default_value if arg.has_default_value() else inspect.Parameter.empty,
                    not arg.kwarg_only,
                    str(arg.real_type).replace("SymInt", "int"),
                )
                for arg in schema.arguments
            ]
            for schema in schemas
        ]
    parameters = inspect.signature(op).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [[_Parameter(p.name, p.default, p.kind is not p.KEYWORD_ONLY, "") for p in named]]

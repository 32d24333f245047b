"""Reads an op's parameters from its Python signature or torch's schemas, and binds arguments."""

import functools
import inspect
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch

from shardplug import _torch

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Argument(NamedTuple):
    """Like `inspect.Parameter`, but it may have any name, such as `from`. A schema says more."""

    name: str
    kind: Any
    default: Any = Parameter.empty
    type: str = ""
    """The type in the schema, such as "Optional[List[int]]"."""
    is_out: bool = False
    is_written: bool = False
    annotation: Any = Parameter.empty


Overload = list[Argument]


@functools.lru_cache(4096)  # a program may make new functions for ever
def overloads(op: Any) -> list[Overload]:
    """Every list of parameters that an op takes. There are none if they cannot be read."""
    if schemas := _torch.schemas(op):
        return [list(map(_from_schema, schema.arguments)) for schema in schemas]
    try:
        found = from_signature(inspect.signature(op))
    except (TypeError, ValueError):
        return []
    # `(*args, **kwargs)` is a wrapper's signature, and says nothing.
    return [] if tuple(argument.kind for argument in found) == VARIADIC else [found]


def from_signature(signature: Signature) -> Overload:
    parameters = signature.parameters.values()
    return [Argument(p.name, p.kind, p.default, annotation=p.annotation) for p in parameters]


def _from_schema(argument: torch.Argument) -> Argument:
    return Argument(
        argument.name,
        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
        argument.default_value if argument.has_default_value() else Parameter.empty,
        str(argument.real_type).replace("SymInt", "int").replace("SymBool", "bool"),
        argument.is_out,
        bool(argument.alias_info and argument.is_write),
    )


def named_arguments(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """The arguments by name, in order and with defaults, for each overload that the call fits."""
    for parameters in by_python_names(op):
        positional = [p.name for p in parameters if p.kind in POSITIONAL]
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        named = {p.name: given.get(p.name, p.default) for p in parameters}
        fits = len(given) == len(args) + len(kwargs) and given.keys() <= named.keys()
        if fits and all(_has_type(named[p.name], p.type) for p in parameters):
            yield named


def parameter_names(op: Any) -> set[str]:
    """The names in any overload."""
    return {parameter.name for parameters in by_python_names(op) for parameter in parameters}


def _has_type(value: Any, kind: str) -> bool:
    if value is Parameter.empty:
        return False
    if kind == "bool":
        return isinstance(value, bool)
    if kind.replace("Optional[", "").startswith(("int", "List[int]")):
        return not isinstance(value, bool | torch.Tensor | str | float)
    return kind != "Tensor" or isinstance(value, torch.Tensor)


def by_python_names(op: Any, variadic: bool = False) -> Iterator[Overload]:
    """The parameters that a caller can name. A builtin's `self` is called `input` in Python."""
    for overload in overloads(op):
        named = [p for p in overload if variadic or p.kind not in VARIADIC]
        if _torch.is_builtin(op):
            named = [p._replace(name="input") if p.name == "self" else p for p in named]
        yield named

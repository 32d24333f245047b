"""Reads an op's parameters, from its Python signature or from torch's schemas."""

import functools
import inspect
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
    return [Argument(p.name, p.kind, p.default) for p in signature.parameters.values()]


def _from_schema(argument: torch.Argument) -> Argument:
    return Argument(
        argument.name,
        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
        argument.default_value if argument.has_default_value() else Parameter.empty,
        str(argument.real_type).replace("SymInt", "int").replace("SymBool", "bool"),
        argument.is_out,
        bool(argument.alias_info and argument.is_write),
    )

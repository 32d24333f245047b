"""Numbers that are passed as tensors or NumPy scalars, which torch's parser takes for numbers.

Implementations get Python's numbers instead, so that a cached decision has the values in its key.
"""

import functools
import inspect
import re
from numbers import Number
from typing import Any

import numpy
import torch
from torch import Tensor

from shardplug import _torch
from shardplug._plugins.schemas import POSITIONAL, overloads
from shardplug._tensor.calls import Args, Kwargs

_USUAL = frozenset({int, float, bool, str, type(None)})


def with_numbers(func: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments with Python's numbers in place of the others, or None if there are none."""
    if (slots := _number_slots(func, len(args), tuple(kwargs))) is None:
        return None
    given = (*args, *kwargs.values())
    flags = not _torch.is_builtin(func)
    values = [_as_number(value, slot, flags) for value, slot in zip(given, slots, strict=True)]
    if all(new is old for new, old in zip(values, given, strict=True)):
        return None
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def _as_number(value: Any, is_number: bool, flags: bool) -> Any:
    """`value` as a Python number, if it stands for one. Tensors count only if `is_number`.

    Without `flags`, a bool tensor is kept, as torch's parser reads it as a dim and never as a flag.
    """
    kind = type(value)
    if kind in _USUAL:
        return value
    if isinstance(value, Tensor):
        if not is_number or value.requires_grad or value.is_nested or value.is_meta:
            return value
        return value if value.ndim or (value.dtype is torch.bool and not flags) else value.item()
    if kind is tuple or kind is list:
        items = [_as_number(item, is_number, flags) for item in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else kind(items)
    if is_number and kind is numpy.ndarray and not value.ndim:
        value = value[()]
    if isinstance(value, numpy.integer):
        return int(value)
    return float(value) if isinstance(value, numpy.floating) else value


@functools.lru_cache(maxsize=4096)
def _number_slots(func: Any, count: int, names: tuple[str, ...]) -> tuple[bool, ...] | None:
    """For each argument, whether no overload that fits the call takes a tensor there."""
    overloads = _overloads(func)
    if not overloads:
        return None
    known = {name for overload in overloads for name, _, _ in overload}
    fitting = [
        overload
        for overload in overloads
        if count <= sum(positional for _, positional, _ in overload)
        and known.intersection(names) <= {name for name, _, _ in overload[count:]}
    ]
    # If none fits, a list is spread over the arguments, as in `x.view(2, 3)`.
    tensors = {
        key
        for overload in fitting or overloads
        for at, (name, positional, takes_tensor) in enumerate(overload)
        for key in ([name, at] if positional else [name])
        if takes_tensor
    }
    spread = _torch.is_builtin(func) or bool(fitting)
    # A method's own tensor comes first, whatever its place in the schema.
    by_place = (spread and at > 0 and at not in tensors for at in range(count))
    return *by_place, *(name in known and name not in tensors for name in names)


def _overloads(func: Any) -> list[list[tuple[str, bool, bool]]]:
    """Each parameter's name, whether it is positional, and whether it may be a tensor."""
    if inspect.isfunction(inspect.unwrap(func)) and _torch.is_torchs_own(func):
        parameters = inspect.signature(func).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return [[(p.name, p.kind is not p.KEYWORD_ONLY, _may_be_tensor(p)) for p in named]]
    schemas = (each for each in overloads(func) if all(p.type for p in each))
    return [[(p.name, p.kind in POSITIONAL, "Tensor" in p.type) for p in each] for each in schemas]


def _may_be_tensor(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name not in ("dim", "dims") and not isinstance(parameter.default, Number)
    # The annotations for lists of sizes, such as `BroadcastingList2[int]`, evaluate to None.
    text = str(parameter.annotation)
    return "tensor" in text.lower() or not re.search(r"\b(int|float|bool)\b|^None$", text)

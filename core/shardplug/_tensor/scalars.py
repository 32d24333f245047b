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
from shardplug._plugins.schemas import POSITIONAL, VARIADIC, Argument, overloads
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
    is_python = inspect.isfunction(inspect.unwrap(func)) and _torch.is_torchs_own(func)
    found = [[p for p in each if p.kind not in VARIADIC] for each in overloads(func)]
    if not (found := [each for each in found if is_python or all(p.type for p in each)]):
        return None
    known = {p.name for overload in found for p in overload}
    fitting = [
        overload
        for overload in found
        if count <= sum(p.kind in POSITIONAL for p in overload)
        and known.intersection(names) <= {p.name for p in overload[count:]}
    ]
    # If none fits, a list is spread over the arguments, as in `x.view(2, 3)`.
    tensors = {
        key
        for overload in fitting or found
        for at, p in enumerate(overload)
        for key in ([p.name, at] if p.kind in POSITIONAL else [p.name])
        if _may_be_tensor(p)
    }
    spread = _torch.is_builtin(func) or bool(fitting)
    # A method's own tensor comes first, whatever its place in the schema.
    by_place = (spread and at > 0 and at not in tensors for at in range(count))
    return *by_place, *(name in known and name not in tensors for name in names)


def _may_be_tensor(parameter: Argument) -> bool:
    if parameter.type:
        return "Tensor" in parameter.type
    if parameter.annotation is inspect.Parameter.empty:
        return parameter.name not in ("dim", "dims") and not isinstance(parameter.default, Number)
    # The annotations for lists of sizes, such as `BroadcastingList2[int]`, evaluate to None.
    text = str(parameter.annotation)
    return "tensor" in text.lower() or not re.search(r"\b(int|float|bool)\b|^None$", text)

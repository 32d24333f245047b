"""Finds the tensors in a module's output, inside tuples, lists, dicts and dataclasses.

An output is the user's object. So unlike `calls.map_tensors`, which is for the arguments of ops,
this keeps each container's class and survives cycles. Torch's pytree skips unregistered classes.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from torch import Tensor


def container_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container that `replace_tensors` looks into, or else None."""
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, MutableMapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    return None


def replace_tensors(
    value: Any,
    change: Callable[[Tensor], Tensor],
    in_place: bool = False,
    above: tuple[int, ...] = (),
) -> Any:
    """Return `value` with `change` applied to each tensor in it.

    A container is copied only if its items change. With `in_place` it is updated instead, unless it
    is a tuple. `above` has the ids of the enclosing containers, so that a cycle ends.
    """
    if isinstance(value, Tensor):
        return change(value)
    if (items := container_items(value)) is None or id(value) in above:
        return value
    above = (*above, id(value))
    both = ((key, old, replace_tensors(old, change, in_place, above)) for key, old in items)
    new = {key: item for key, old, item in both if item is not old}
    if not new:
        return value
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", type(value))  # a named tuple has _make
        return rebuild([new.get(index, old) for index, old in enumerate(value)])
    value = value if in_place else copy.copy(value)
    for key, item in new.items():
        if isinstance(value, list | MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)  # the dataclass may be frozen
    return value

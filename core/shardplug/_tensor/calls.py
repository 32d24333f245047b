"""Finding the tensors in a call's arguments or results."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._plugins.schemas import overloads
from shardplug._plugins.spellings import IN_PLACE_OPERATORS

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_WRITING_OPERATORS = {"__setitem__"}.union(*IN_PLACE_OPERATORS.values())


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts, in order."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        value = (value,)
    for item in value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (list, tuple, dict, slice)):
            yield from tensors_in(item)


def map_tensors(func: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `func` applied to each tensor that `tensors_in` would find."""
    if isinstance(value, Tensor):
        return func(value)
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, dict):
        return {key: map_tensors(func, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_tensors(func, (value.start, value.stop, value.step)))
    items = [map_tensors(func, item) for item in value]
    return type(value)(*items) if hasattr(value, "_make") else type(value)(items)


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

    This is for a user's object, such as a module's output. So unlike `map_tensors`, it keeps each
    container's class and survives cycles. Torch's pytree would skip unregistered classes.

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


def find_tensors(value: Any) -> list[Tensor]:
    """The tensors that `replace_tensors` would find in a user's object, in order."""
    found: list[Tensor] = []
    replace_tensors(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def copied(value: Any) -> Any:
    """A copy of the lists and dicts in nested arguments, which the caller may change later."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def written(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[Any]:
    """The tensors that a call writes, going by the op's schema, its name or `inplace=True`."""
    places = written_places(func) or ([(0, "input")] if kwargs.get("inplace") else [])
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    return list(tensors_in(values))


@functools.cache
def written_places(func: Callable[..., Any]) -> list[tuple[int, str]]:
    """The position and name of each parameter that `func` always writes."""
    name = getattr(func, "__name__", "")
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if _torch.is_library_op(func):
        return [(at, p.name) for at, p in enumerate(overloads(func)[0]) if p.is_written]
    if in_place and name.startswith("_fused_") and _torch.is_builtin(func):
        # A fused optimizer writes its state too. It writes gradients only to unscale them.
        parameters = enumerate(overloads(func)[0])
        return [(at, p.name) for at, p in parameters if p.is_written and p.name != "grads"]
    return [(0, "input")] if in_place else []

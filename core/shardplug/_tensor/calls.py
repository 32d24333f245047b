"""Finding the tensors in a call's arguments."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._plugins.schemas import overloads

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_WRITING_OPERATORS = {
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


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

"""Nested state, and its form in JSON."""

import base64
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: The keys and indices that lead to a value.
Path = tuple[Any, ...]

#: The containers and objects that lie around a value: their ids, each with its path.
Outer = Mapping[int, Path]

_MOST_NESTED = 200  # a level takes up to three of Python's 1,000 frames, in JSON too
#: What a subclass is saved as. These methods pass over the subclass's own, such as an enum's.
_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    bytes: bytes.__bytes__,
    tuple: tuple,
    set: set,
}
_REMEDIES = {Enum: "Save its .name or .value", os.PathLike: "Save os.fspath() of it"}
_NUMERIC = "biufc"  # NumPy's kinds of dtype: bool, int, unsigned, float and complex


def name_of(path: Path) -> str:
    """How messages and files spell a path of keys."""
    return ".".join(map(str, path))


def is_stateful(value: object) -> bool:
    """Whether it is a module, an optimizer, a scheduler or the like."""
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type | Mapping) and all(map(callable, methods))


def check_root(state: object) -> None:
    if not (isinstance(state, Mapping) or is_stateful(state)):
        raise TypeError(
            "the state must be a dict, or an object with state_dict() and load_state_dict(), "
            f"not a {type(state).__name__}"
        )


def inside(value: object, path: Path, outer: Outer) -> Outer:
    """`outer` with one more container. Refuses one that is in itself, or nested too deeply."""
    if (first := outer.get(id(value))) is not None:
        holder = repr(name_of(first)) if first else "the state"
        raise ValueError(
            f"{holder} contains itself, as {name_of(path)!r}, and a checkpoint cannot hold a "
            "cycle. Leave that entry out"
        )
    if len(outer) >= _MOST_NESTED:
        raise ValueError(
            f"the state is nested too deeply under {name_of(path[:5])!r}: a checkpoint holds up "
            f"to {_MOST_NESTED} levels. Flatten it"
        )
    return {**outer, id(value): path}


def check_nesting(value: Any, path: Path, outer: Outer) -> None:
    """Refuse containers that a walk would not get out of. It does not look into objects."""
    if isinstance(value, Mapping):
        outer = inside(value, path, outer)
        for key, item in value.items():
            check_nesting(key, path, outer)
            check_nesting(item, (*path, key), outer)
    elif isinstance(value, list | tuple | set):
        outer = inside(value, path, outer)
        for index, item in enumerate(value):
            check_nesting(item, (*path, index), outer)


def state_of(owner: Any, path: Path, **options: Any) -> Any:
    """An object's `state_dict()`."""
    try:
        return owner.state_dict(**options)
    except RecursionError:
        where = f" in {name_of(path)!r}" if path else ""
        raise ValueError(
            f"the state_dict() of the {type(owner).__name__}{where} recursed without end. If it "
            "has itself or a parent as a submodule, keep that one in a list, which hides it"
        ) from None


def snapshot(value: Any, path: Path, outer: Outer) -> Any:
    """Plain dicts, lists and tuples, with each stateful object replaced by its state."""
    if is_stateful(value):
        outer = inside(value, path, outer)
        return snapshot(state_of(value, path), path, outer)
    if isinstance(value, Mapping):
        outer = inside(value, path, outer)
        for key in value:
            check_nesting(key, path, outer)
        return {key: snapshot(item, (*path, key), outer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        outer = inside(value, path, outer)
        items = [snapshot(item, (*path, index), outer) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    check_nesting(value, path, outer)
    return value


def contains(value: Any, kind: type) -> bool:
    """Whether a `kind` or a stateful object is in it, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return any(contains(item, kind) for item in items)
    return isinstance(value, kind) or is_stateful(value)


def leaves(value: Any, kind: type, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each `kind` and each other value, with its path. A list with no `kind` in it is one value."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, kind, (*path, key))
    elif isinstance(value, list | tuple) and contains(value, kind):
        for index, item in enumerate(value):
            yield from leaves(item, kind, (*path, index))
    else:
        yield path, value


def encode(value: Any, names: Mapping[Path, str], path: Path = ()) -> Any:
    """A snapshot as JSON's types. `names` says what each tensor is stored as."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Tensor) and path in names:
        return {"tensor": names[path]}
    if kind is dict:
        pairs = value.items()
        return {"dict": [[encode(k, {}, path), encode(v, names, (*path, k))] for k, v in pairs]}
    if kind in (list, tuple):
        items = [encode(item, names, (*path, index)) for index, item in enumerate(value)]
        return items if kind is list else {"tuple": items}
    if kind is set:
        return {"set": sorted((encode(item, {}, path) for item in value), key=json.dumps)}
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMERIC:
        shape = list(value.shape) if kind is np.ndarray else None
        return {"numpy": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
    for base, convert in _BASES.items():
        if isinstance(value, base):
            plain = convert(value)
            if value == plain or plain != plain:  # a NaN equals nothing
                return encode(plain, {}, path)
    remedies = (text for each, text in _REMEDIES.items() if isinstance(value, each))
    remedy = next(
        remedies,
        "Convert it to tensors, numbers, strings, lists and dicts, or give it state_dict() and "
        "load_state_dict()",
    )
    raise TypeError(
        f"cannot save the {kind.__name__} in {name_of(path)!r}, since nothing is pickled. {remedy}"
    )


def decode(node: Any, tensor: Callable[[str], Any]) -> Any:
    """The reverse of `encode`, with `tensor(name)` for each tensor."""
    if isinstance(node, list):
        return [decode(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("tensor", str(name))]:
            return tensor(name)
        case [("dict", list(pairs))]:
            return {decode(key, tensor): decode(item, tensor) for key, item in pairs}
        case [("tuple", list(items))]:
            return tuple(decode(items, tensor))
        case [("set", list(items))]:
            return set(decode(items, tensor))
        case [("float", str(text))]:
            return float(text)
        case [("complex", str(text))]:
            return complex(text)
        case [("bytes", str(text))]:
            return base64.b64decode(text)
        case [("dtype", str(name))]:
            return dtype_named(name)
        case [("numpy", [str(dtype), shape, str(text)])] if np.dtype(dtype).kind in _NUMERIC:
            array = np.frombuffer(base64.b64decode(text), dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
    raise ValueError(f"it has a value of an unknown kind, {str(node)[:80]}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)  # getattr would import torch's lazy submodules
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype

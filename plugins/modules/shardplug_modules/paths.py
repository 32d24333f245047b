"""Finds the submodules, parameters and buffers of a module by their dotted paths."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn


def modules_of(root: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the modules by path. One that is shared appears under each of its paths."""
    return dict(root.named_modules(prefix=prefix, remove_duplicate=False))


def own_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield a module's parameters and buffers, without those of its children."""
    yield from module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    yield from module.named_buffers(prefix, recurse=False, remove_duplicate=False)


def tensors_of(root: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the parameters and buffers by path. A tied one appears under each of its paths."""
    modules = modules_of(root, prefix).items()
    return dict(pair for path, module in modules for pair in own_tensors(module, path))


def distinct_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return each parameter and buffer once, under its first path."""
    first: dict[int, str] = {}
    return {p: x for p, x in tensors_of(root).items() if first.setdefault(id(x), p) == p}


def join(prefix: str, path: str) -> str:
    """Join two paths, either of which may be empty."""
    return f"{prefix}.{path}".strip(".")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def owner_of(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    """Return the module that has `path` as an attribute, and the attribute's name."""
    prefix, _, name = path.rpartition(".")
    return root.get_submodule(prefix), name


def find_tensors(root: nn.Module, key: str, paths: Collection[str]) -> list[str]:
    """Return those of the tensors' `paths` that a plan's key names, or raise if there is none."""
    if found := _matches(key, paths):
        return found
    start = f"cannot shard {key!r}:"
    value = _follow(root, key, start)
    own = [name for name, _ in own_tensors(value)] if isinstance(value, nn.Module) else []
    hint = f". Did you mean {join(key, own[0])!r}?" if own else ""
    raise ValueError(f"{start} a spec needs a parameter or buffer, but it is {_kind(value)}{hint}")


def find_modules(root: nn.Module, key: str, paths: Collection[str], verb: str) -> list[str]:
    """Return those of the modules' `paths` that a plan's key names, or raise if there is none."""
    if found := _matches(key, paths):
        return found
    start = f"cannot {verb} {key!r}:"
    value = _follow(root, key, start)
    raise AttributeError(f"{start} it must name a module, but it is {_kind(value)}")


def _matches(key: str, paths: Collection[str]) -> list[str]:
    if "*" not in key:
        return [key] if key in paths else []
    wanted = key.split(".")
    return [
        path
        for path in paths
        if path
        and path.count(".") == len(wanted) - 1
        and all(part in ("*", found) for part, found in zip(wanted, path.split("."), strict=True))
    ]


def _follow(root: nn.Module, key: str, start: str) -> object:
    """Return the first attribute that a key leads to. An error's message begins with `start`."""
    found: list[Any] = [root]
    for part in key.split(".") if key else ():
        owners = [each for each in found if isinstance(each, nn.Module)]
        if not owners:
            raise AttributeError(f"{start} what comes before {part!r} is not a module")
        members = [pair for x in owners for pair in (*x.named_children(), *own_tensors(x))]
        found = [value for name, value in members if part in ("*", name)]
        found = found or [getattr(owner, part) for owner in owners if hasattr(owner, part)]
        if not found:
            names = list(dict.fromkeys(name for name, _ in members))
            raise AttributeError(
                f"{start} {type(owners[0]).__name__} has no {part!r}. {_hint(part, names)}"
            )
    return found[0]


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _hint(part: str, names: list[str]) -> str:
    if "*" in part and part != "*":
        return "A * stands for a whole part of a path, as in 'layers.*.weight'"
    if close := difflib.get_close_matches(part, names, 1):
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(names) > 8 else ""
    return f"It has {', '.join(map(repr, names[:8])) or 'nothing'}{more}"

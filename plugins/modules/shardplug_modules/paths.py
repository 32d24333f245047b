"""Finding a module's parts by dotted path."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """Every module under every path to it."""
    return dict(root.named_modules(remove_duplicate=False))


def own_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """A module's parameters and buffers, without those of its children."""
    yield from module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    yield from module.named_buffers(prefix, recurse=False, remove_duplicate=False)


def tensors_of(root: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer under every path to it."""
    return dict(pair for path, part in modules_of(root).items() for pair in own_tensors(part, path))


def distinct(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under its first path."""
    first: dict[int, str] = {}
    return {path: x for path, x in tensors.items() if first.setdefault(id(x), path) == path}


def join(prefix: str, path: str) -> str:
    """The path from the root, for one that starts at the module `prefix`. Either may be empty."""
    return f"{prefix}.{path}".strip(".")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def owner_of(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that has `path` as an attribute, and the attribute's name."""
    prefix, _, name = path.rpartition(".")
    return root.get_submodule(prefix), name


def is_inside(path: str, subtree: str) -> bool:
    return not subtree or path.startswith(subtree + ".")


def find(
    root: nn.Module,
    key: str,
    paths: Collection[str],
    wants_tensor: bool = False,
    verb: str = "shard",
) -> list[str]:
    """Those of `paths` that a plan's key names. If there is none, the error says why."""
    if found := _matches(key, paths):
        return found
    raise _no_match(root, key, wants_tensor, verb)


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


def _no_match(root: nn.Module, key: str, wants_tensor: bool, verb: str) -> Exception:
    start = f"cannot {verb} {key!r}:"
    found: list[Any] = [root]
    for part in key.split(".") if key else ():
        owners = [each for each in found if isinstance(each, nn.Module)]
        if not owners:
            return AttributeError(f"{start} what comes before {part!r} is not a module")
        members = [pair for owner in owners for pair in _members(owner).items()]
        found = [value for name, value in members if part in ("*", name)]
        found = found or [getattr(owner, part) for owner in owners if hasattr(owner, part)]
        if not found:
            names = list(dict.fromkeys(name for name, _ in members))
            return AttributeError(
                f"{start} {type(owners[0]).__name__} has no {part!r}. {_hint(part, names)}"
            )
    what = "None" if found[0] is None else f"a {type(found[0]).__name__}"
    if not wants_tensor:
        return AttributeError(f"{start} it must name a module, but it is {what}")
    own = [name for name, _ in own_tensors(found[0])] if isinstance(found[0], nn.Module) else []
    hint = f". Did you mean {join(key, own[0])!r}?" if own else ""
    return ValueError(f"{start} a spec needs a parameter or buffer, but it is {what}{hint}")


def _members(module: nn.Module) -> dict[str, object]:
    return dict(module.named_children()) | dict(own_tensors(module))


def _hint(part: str, names: list[str]) -> str:
    if "*" in part and part != "*":
        return "A * stands for a whole part of a path, as in 'layers.*.weight'"
    if close := difflib.get_close_matches(part, names, 1):
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(names) > 8 else ""
    return f"It has {', '.join(map(repr, names[:8])) or 'nothing'}{more}"

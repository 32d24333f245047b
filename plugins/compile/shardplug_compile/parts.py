"""Which modules to compile for the one that the user gave.

shardplug's hooks look at layouts, so torch cannot trace through a module that has one. They are on
a sharded model inside a wrapper such as PEFT's, and on each fully sharded layer. Nor can it trace
through activation checkpoints.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn


def parts_to_compile(module: nn.Module) -> list[nn.Module]:
    """The traceable blocks inside `module` if they have most of its weights, or else itself."""
    parts = list(dict.fromkeys(_traceable(module)))
    return parts if 2 * _size(nn.ModuleList(parts)) > _size(module) else [module]


def _traceable(module: nn.Module) -> Iterator[nn.Module]:
    inner = list(module.children() if _has_checkpoint(module) else _outermost_barriers(module))
    if not inner and not isinstance(module, nn.ModuleList):
        yield module
    for each in inner:
        if next(each.children(), None) is not None:  # a lone layer would gain nothing
            yield from _traceable(each)


def _outermost_barriers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        hooks = (*child._forward_pre_hooks.values(), *child._forward_hooks.values())
        ours = any(home_of(hook).startswith("shardplug") for hook in hooks)
        yield from [child] if ours or _has_checkpoint(child) else _outermost_barriers(child)


def home_of(function: Any) -> str:
    """The module that has a callable's code, whatever it claims to wrap."""
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def _has_checkpoint(module: nn.Module) -> bool:
    """Whether it has the flag by which transformers and diffusers both turn checkpoints on."""
    return bool(getattr(module, "gradient_checkpointing", False))


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())

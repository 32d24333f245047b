"""Gathers the tensors of a nested state dict, and cuts them to fit a model."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from shardplug._tensor.calls import replace_tensors
from shardplug._tensor.sharded import full_tensor, layout_of, owning_groups, reshard


def gather_state(state: Any, keep: bool = True, *, to_cpu: bool = True) -> Any:
    """`state` with its sharded tensors whole. Every rank calls it, and tied tensors stay tied.

    A rank that does not `keep` them gets None in their place, and never holds more than one.
    """

    @functools.cache
    def whole(x: Tensor) -> Any:
        if not owning_groups(x):
            return x
        x = full_tensor(x.detach())
        return (x.cpu() if to_cpu else x) if keep else None

    return replace_tensors(state, whole)


def cut_state(state: Any, like: Mapping[str, Any]) -> Any:
    """`state` with each tensor cut as the one in `like` that has its dotted key, or else whole."""
    return mapped(lambda key, x: laid_out_like(like.get(key), x), state)


def laid_out_like(target: Any, x: Tensor) -> Tensor:
    """`x`, cut as `target` is. If their shapes differ, it is left for torch to use or refuse."""
    ours, theirs = layout_of(x), layout_of(target)
    is_alike = (ours and ours.bare) is (theirs and theirs.bare)
    if is_alike or (isinstance(target, Tensor) and x.shape != target.shape):
        return x
    whole = full_tensor(x.detach())
    return reshard(whole, theirs) if theirs else whole


def mapped(change: Callable[[str, Tensor], Any], value: Any, key: str = "") -> Any:
    """A copy of nested state, with `change(dotted key, tensor)` in place of each tensor."""
    if isinstance(value, Tensor):
        return change(key.removeprefix("."), value)
    if isinstance(value, dict):
        value = copy.copy(value)  # a module's state dict also has its versions, as an attribute
        for name, item in value.items():
            value[name] = mapped(change, item, f"{key}.{name}")
    elif type(value) in (list, tuple):
        value = type(value)(mapped(change, item, f"{key}.{i}") for i, item in enumerate(value))
    return value

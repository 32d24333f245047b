"""Calls that need the values of their partial tensors, and so must all-reduce them first."""

from typing import Any

from torch import Tensor

from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in
from shardplug._tensor.partial import PartialTensor
from shardplug._tensor.sharded import group_in, mixed_groups
from shardplug._torch import as_local


def reduced(value: Any) -> Any:
    """Nested values, with a plain view of the sum in place of each partial tensor."""
    return map_tensors(_plain, value)


def _plain(x: Tensor) -> Tensor:
    if type(x) is not PartialTensor:
        return x
    with as_local():
        x._sum.reduce()
        return x.view(x.shape)


def with_sums(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Take the pending sums, and call again as if the partial tensors were plain."""
    tensors = list(tensors_in((args, kwargs)))
    sums = [x._sum for x in tensors if type(x) is PartialTensor]
    sharded_on = group = group_in(tensors, None)
    for state in sums:
        group = group or state.group
        if state.pending and state.group is not group:
            raise mixed_groups(f"call {op_name(func)}", group, state.group)
    # Without shards, dispatch can stay off, unless a callback among the arguments uses some.
    has_shards = sharded_on is not None or not {Tensor, PartialTensor}.issuperset(types)
    if not has_shards and not any(map(callable, (*args, *kwargs.values()))):
        with as_local():
            for state in sums:
                state.reduce()
            return func(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def plain(x: Tensor) -> Tensor:
        value = _plain(x)
        originals[id(value)] = x
        return value

    args, kwargs = map_tensors(plain, (args, kwargs))
    result = func(*args, **kwargs)
    for view in tensors_in(kwargs.get("out")):
        if type(out := originals[id(view)]) is PartialTensor and out.shape != view.shape:
            with as_local():  # the op has resized only the view
                out.set_(view)  # type: ignore[call-overload]
    return map_tensors(lambda out: originals.get(id(out), out), result)

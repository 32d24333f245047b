"""Calls that dispatch makes again in another form, so that no implementation has to serve them."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.axes import mesh_of
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name
from shardplug._tensor import cache
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.partial import PartialTensor, reduced
from shardplug._tensor.runners import Rule
from shardplug._tensor.sharded import (
    ShardedTensor,
    full_tensor,
    groups_of,
    owning_groups,
    pending_groups,
    reshard,
)

_ACCUMULATE_IN_OUT = {torch.sum, torch.nansum, torch.mean, torch.prod, torch.cumsum, torch.cumprod}


def with_sums(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Take the pending sums, and call again as if they had never been put off."""
    partials = {id(x): x for x in tensors_in((args, kwargs)) if hasattr(type(x), "_summed")}
    cutting = groups_of(args, kwargs)
    pending = {axis for x in partials.values() for axis in pending_groups(x)}
    if len(pending.union(cutting)) > 1:
        mesh_of(f"call {op_name(func)}", (*cutting, *pending))
    # Without shards, dispatch can stay off, unless a callback among the arguments uses some.
    has_shards = cutting or not {Tensor, PartialTensor}.issuperset(types)
    if not has_shards and not any(map(callable, (*args, *kwargs.values()))):
        with _torch.as_local():
            for x in partials.values():
                x._sum.reduce()  # type: ignore[attr-defined]
            return func(*args, **kwargs)
    cut = _scattered(func, args) if pending.intersection(cutting) and not kwargs else {}
    views: dict[int, Any] = {
        key: cut[key] if key in cut else reduced(x) for key, x in partials.items()
    }
    result = _call_replacing(func, args, kwargs, views)
    for out in tensors_in(kwargs.get("out")):
        if id(out) in views and out.shape != views[id(out)].shape:
            with _torch.as_local():  # the op has resized only the view
                out.set_(views[id(out)])
    return result


def _scattered(func: Any, args: Args) -> dict[int, Tensor]:
    """The pending operands that the op's rule would cut, by id, each from one reduce-scatter."""
    tensors = [x for x in args if x is not None]
    if not all(isinstance(x, Tensor) and x.ndim for x in tensors) or written(func, args, {}):
        return {}
    first = next(iter(registry.table().implementations(func)), None)
    if not (first and first.mesh and first.spec is None and isinstance(first.call, Rule)):
        return {}
    runner = cache.runner_for(first.call, args, {})
    return {
        id(x): reshard(x, target)
        for x, target in zip(tensors, runner._targets if runner else (), strict=False)
        if target and pending_groups(x) and {*pending_groups(x)} <= {*target.groups}
    }


def with_whole_tensors(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call again with plain tensors in place of ours, and pass on any write to them.

    This is for calls that have another tensor subclass, such as a quantized weight. Most switch
    dispatch off for the ops that they do not know, and would then compute with this rank's shard.
    """
    if any(x.is_nested for x in tensors_in((args, kwargs))):  # these are refused, in `intakes`
        return NotImplemented
    ours = {id(x): x for x in tensors_in((args, kwargs)) if owning_groups(x)}
    if not ours or not all(issubclass(kind, Tensor) for kind in types):  # such as a tracer's proxy
        return NotImplemented
    copies = {key: full_tensor(x) for key, x in ours.items() if isinstance(x, ShardedTensor)}
    result = _call_replacing(func, args, kwargs, reduced(ours) | copies)
    if any(out._base is copy for out in tensors_in(result) for copy in copies.values()):
        raise TypeError(
            f"{op_name(func)} would give another subclass a view of a tensor, and there is only "
            "this rank's part of it to view. Pass it full_tensor(x)"
        )
    for x in (*written(func, args, kwargs), *tensors_in(kwargs.get("out"))):
        if id(x) in copies:
            x.copy_(copies[id(x)])
    return result


def _call_replacing(func: Any, args: Args, kwargs: Kwargs, plain: dict[int, Tensor]) -> Any:
    """Make a call with some tensors replaced, by id. A result that is one of them is put back."""
    originals = {id(plain[id(x)]): x for x in tensors_in((args, kwargs)) if id(x) in plain}
    args, kwargs = map_tensors(lambda x: plain.get(id(x), x), (args, kwargs))
    return map_tensors(lambda out: originals.get(id(out), out), func(*args, **kwargs))


def without_out(out: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make the call without `out`, and copy its result there. A plain `out` gets all of it."""
    targets = list(tensors_in(out))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((out, args, kwargs))):
        raise RuntimeError(
            f"{op_name(func)}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    if not groups_of(args, kwargs):
        # Factories take their dtype from the destination.
        scratch = map_tensors(lambda x: torch.empty(0, dtype=x.dtype, device=x.device), out)
        kwargs["out"] = scratch
    elif func in _ACCUMULATE_IN_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    result = func(*args, **kwargs)
    pairs = list(zip(targets, tensors_in(result), strict=True))
    for target, value in pairs:
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"result type {value.dtype} can't be cast to out's {target.dtype}")
        if target.shape != value.shape and isinstance(target, ShardedTensor):
            raise RuntimeError(
                f"a sharded `out` of shape {list(target.shape)} cannot be resized to "
                f"{list(value.shape)}"
            )
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return out if isinstance(out, Tensor) else type(result)(targets)


def has_mixed_list(args: Args) -> bool:
    """Whether the first list holds several subclasses, or groups that may not make one mesh.

    They do make one if a single tensor has them all.
    """
    tensors = args[0] if args and isinstance(args[0], list | tuple) else ()
    if len(kinds := set(map(_kind, tensors)) - {Tensor}) < 2:
        return False
    if not all(isinstance(kind, tuple) for kind in kinds):
        return True
    return len(set().union(*kinds)) > max(map(len, kinds))


def one_kind_at_a_time(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Call a foreach or fused op once for each kind of entry in its lists, and join the results.

    Torch puts all of a model's gradients in one list, even those of different process groups.
    """
    places: dict[Any, list[int]] = {}
    for at, x in enumerate(args[0]):
        places.setdefault(_kind(x), []).append(at)

    def call(some: list[int]) -> Any:
        def entries(value: Any) -> Any:
            whole_list = isinstance(value, list | tuple) and len(value) == len(args[0])
            return [value[at] for at in some] if whole_list else value

        return func(*map(entries, args), **{name: entries(x) for name, x in kwargs.items()})

    results = list(map(call, places.values()))
    if func.__name__.endswith("_"):
        return results[0] and args[0]  # the op returns either None or its first list
    by_place = dict(zip(chain(*places.values()), chain(*results), strict=True))
    return tuple(by_place[at] for at in range(len(args[0])))


def _kind(x: Any) -> Any:
    """The axes of one of our tensors, or else the class."""
    return owning_groups(x) or (Tensor if type(x) is nn.Parameter else type(x))

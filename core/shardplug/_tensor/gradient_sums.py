"""One all-reduce for a plain tensor's gradient, however many sharded ops use that tensor.

For example, q, k and v are all computed from one input. Their gradients are added on each rank
first, because all three ops get the same alias of that input.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._tensor import buckets, moves

# An alias keeps its leaf alive, so it must expire. Age is counted in uses, which is the same on all
# ranks. A cache bounded by size would depend on when each rank collects garbage.
_MAX_AGE = 64
_TAKER = "_shardplug_takes_terms"


class _Shared(NamedTuple):
    source: "weakref.ref[Tensor]"
    grad_fn: Any
    alias: Tensor
    last_used: int


# Each group counts its own uses, since its ranks may do different work in their other groups.
_by_group: "weakref.WeakKeyDictionary[Group, tuple[dict[int, _Shared], Iterator[int]]]"
_by_group = weakref.WeakKeyDictionary()


def take_terms(x: Tensor, make_alias: Callable[[Tensor, Group], Tensor]) -> None:
    """Take over the sums of the gradient of `x`, as to fold them into a reduce-scatter.

    For each use in work that differs over a group, `make_alias(x, group)` is called with dispatch
    off. The gradient of the alias that it returns is this rank's term, which it must get summed.
    """
    vars(x)[_TAKER] = make_alias


def shared_sum_gradient(x: Tensor, group: Group) -> Tensor:
    """`moves.sum_gradient`, with one autograd node for all recent uses of `x`."""
    moves.refuse_transforms()
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    if make_alias := vars(x).get(_TAKER):
        return _noting_sum(make_alias(x, group), group)
    recent, clock = _by_group.get(group) or _by_group.setdefault(group, ({}, itertools.count()))
    key, now = id(x), next(clock)
    for old, shared in list(recent.items()):
        if now - shared.last_used <= _MAX_AGE:
            break
        recent.pop(old, None)

    def drop(_: object) -> None:
        recent.pop(key, None)

    def backward(grad: Tensor) -> Tensor:
        drop(grad)
        return moves.all_reduce(grad, group)

    found = recent.pop(key, None)
    if found and found.source() is x and found.grad_fn is x.grad_fn and _same_data(found.alias, x):
        alias = found.alias
    elif (bucketed := buckets.bucketed_alias(x, group, drop)) is not None:
        alias = bucketed
    else:
        alias = _noting_sum(moves.Move.apply(x, Tensor.detach, backward), group)
    recent[key] = _Shared(weakref.ref(x, drop), x.grad_fn, alias, now)
    return alias


def _noting_sum(alias: Tensor, group: Group) -> Tensor:
    """Tell the tools that walk the graph that the alias's gradient is a term of a sum."""
    if hasattr(node := alias.grad_fn, "__dict__"):  # torch's own nodes take no attributes
        vars(node)["shardplug_sums_over"] = group
    return alias


def _same_data(alias: Tensor, x: Tensor) -> bool:
    """False once `x.data` has been replaced."""
    same_view = alias.shape == x.shape and alias.stride() == x.stride() and alias.dtype is x.dtype
    same_start = _torch.shares_storage(alias, x) and alias.storage_offset() == x.storage_offset()
    return same_view and same_start

"""One gradient all-reduce for a plain value, however many sharded ops it feeds."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug._collectives.group import Group
from shardplug._tensor import moves

# An entry for a leaf keeps that leaf alive, so entries must expire. Age is counted in uses, which
# is the same on all ranks; a cache bounded by size would depend on when each collects garbage.
_MAX_AGE = 64


class _Entry(NamedTuple):
    source: "weakref.ref[Tensor]"
    grad_fn: Any
    alias: Tensor
    used: int


# Each group counts its own uses, since its ranks may do different work in their other groups.
_caches: "weakref.WeakKeyDictionary[Group, tuple[dict[int, _Entry], Iterator[int]]]"
_caches = weakref.WeakKeyDictionary()


def enter(x: Tensor, group: Group) -> Tensor:
    """`moves.enter`, with one autograd node for all recent uses of `x`."""
    moves.refuse_transforms()
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    entries, clock = _caches.get(group) or _caches.setdefault(group, ({}, itertools.count()))
    key, now = id(x), next(clock)
    for old, entry in list(entries.items()):
        if now - entry.used <= _MAX_AGE:
            break
        entries.pop(old, None)

    def drop(_: object) -> None:
        entries.pop(key, None)

    def back(grad: Tensor) -> Tensor:
        drop(grad)
        return moves.total(grad, group)

    found = entries.pop(key, None)
    if found and found.source() is x and found.grad_fn is x.grad_fn and _same_data(found.alias, x):
        alias = found.alias
    else:
        alias = moves.Step.apply(x, Tensor.detach, back)
    entries[key] = _Entry(weakref.ref(x, drop), x.grad_fn, alias, now)
    return alias


def _same_data(alias: Tensor, x: Tensor) -> bool:
    """False once `x.data` has been replaced."""
    same_view = alias.shape == x.shape and alias.stride() == x.stride()
    return same_view and alias.data_ptr() == x.data_ptr() and alias.dtype is x.dtype

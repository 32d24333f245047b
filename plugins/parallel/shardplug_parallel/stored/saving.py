"""Hooks for the tensors that autograd saves, so that it does not keep gathered parameters alive.

A gathered parameter, or a view of one, is saved as its place in a `Gather`. Its memory goes only
with its last reference, so a layer that returns its weight, or keeps it, still has the values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardplug_parallel.stored.gather import as_local


class Source(NamedTuple):
    """How to find a gathered parameter again."""

    dtype: torch.dtype
    fetch: Callable[[int], Tensor | None]
    """Takes the version that was saved, and returns the values, or None if they have changed."""


sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
"""For the storage of each gathered parameter whose layer is running."""


def pack(x: Tensor) -> tuple[Any, ...]:
    with as_local():  # autograd saves no inference tensors, so each has a version
        if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.layout is torch.strided:
            source = sources.get(x.untyped_storage())
            if source and x.dtype is source.dtype and not (x.is_conj() or x.is_neg()):
                return source, x._version, x.shape, x.stride(), x.storage_offset()
        return x.detach(), x._version  # an op's own output would otherwise be part of a cycle


def unpack(packed: tuple[Any, ...]) -> Tensor:
    saved, expected, *view = packed
    if view and (whole := saved.fetch(expected)) is not None:
        return whole.as_strided(*view)
    if not view and saved._version == expected:
        return saved
    # Torch makes this check only for tensors that no hook has packed.
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a {'parameter' if view else 'tensor'} of the local shape "
        f"{list(view[0] if view else saved.shape)}, in a fully sharded layer"
    )


HOOKS = pack, unpack

"""What reductions over a split dim share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, from_layout, full_tensor, layout_of, rules, to_local
from shardplug_ops._labels import is_split_on
from shardplug_ops._local import never_empty, trimmed
from shardplug_ops._shapes import Cut, axes_on, sharded_layout, split_once

_Reduce = Callable[[Tensor], Tensor]


def reduced_locally(op: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a reduction whose dims are whole on each rank."""
    return rules.along(op, reduces=True, pad=True)


def crosses_ranks(x: Tensor, dims: list[int]) -> bool:
    """Whether reducing `dims` combines the data of several ranks, or might: a grid's does."""
    layout = layout_of(x)
    if layout is None or not x.numel() or not x.ndim:
        return False
    return not layout.cuts or is_split_on(x, dims)


def split_within(x: Tensor, dims: list[int]) -> Tensor | None:
    """Return `x` if it is split on one of `dims`. A grid is first cut on one dim."""
    if crosses_ranks(x, dims) and crosses_ranks(x := split_once(x), dims):
        return x
    return None


def by_rank(x: Tensor, dims: list[int], reduce: _Reduce, combine: _Reduce | None = None) -> Tensor:
    """Reduce each local tensor, and `combine` the ranks' results. Both keep `dims`.

    `combine` is by default `reduce` again. It runs once for each axis that cuts one of `dims`.
    """
    part = reduce(padded_local(x))
    for dim, split in reduced_cuts(x, dims):
        part = (combine or reduce)(never_empty(gathered(part, dim, split), dim, 1))
    return with_other_cuts(part, x, dims)


def padded_local(x: Tensor) -> Tensor:
    """The local tensor, with a slice of ones along each dim of which this rank holds nothing.

    All ranks then build the same autograd graph. On zeros, a norm's second gradient is not finite.
    """
    layout = sharded_layout(x)
    local = to_local(x, layout)
    for dim, _ in layout.cuts:
        local = never_empty(local, dim, 1)
    return local


def reduced_cuts(x: Tensor, dims: list[int]) -> list[Cut]:
    """For each axis that cuts one of `dims`: that dim, and what each rank of the axis holds of it.

    A rank is taken to hold all that the earlier axes have brought together.
    """
    return _reduced_cuts(sharded_layout(x), *dims)


@rules.cached
def _reduced_cuts(layout: Any, *dims: int) -> list[Cut]:
    found = []
    for group in axes_on(layout, dims):
        found += layout.line(group).cuts
        layout = layout.without(group)
    return found


def gathered(part: Tensor, dim: int, split: Split, most: int = 1) -> Tensor:
    """Gather the first slices of each rank's part: as many as `split` gives it, up to `most`."""
    layout = _candidates(part.shape, dim, split, most)
    if part.shape != layout.local_shape:
        part = part.narrow(dim, 0, layout.local_shape[dim])
    return full_tensor(from_layout(part, layout))


@rules.cached
def _candidates(shape: torch.Size, dim: int, split: Split, most: int) -> Layout:
    parts = Split([(min(size, most), rank) for rank, size in enumerate(split.sizes)], split.group)
    return Layout([*shape[:dim], parts.length, *shape[dim + 1 :]], dim, parts)


def with_other_cuts(part: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    """Turn this rank's part of a reduction of `x` into the result, which is whole along `dims`."""
    cuts = [cut for cut in sharded_layout(x).cuts if cut[0] not in dims]
    if not cuts:
        return part
    shape = [part.shape[dim] if dim in dims else size for dim, size in enumerate(x.shape)]
    layout = Layout.from_cuts(shape, cuts)
    assert layout
    return from_layout(trimmed(part, layout), layout)


def result_dtype(op: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> torch.dtype:
    """Find the dense op's dtype by running it on a tiny tensor, which also refuses bad dtypes."""
    return op(torch.ones((1,) * x.ndim, dtype=x.dtype, device=x.device), *args, **kwargs).dtype


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x.to(dtype)`, without the cost of dispatch where it would change nothing."""
    return x if dtype in (None, x.dtype) else x.to(dtype)


def widened(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Cast `x` to `dtype`. Halves then become float32, in which dense kernels accumulate."""
    x = cast(x, dtype)
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def finished(x: Tensor, dims: list[int], keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Give a result that was computed with `keepdim=True` the shape that the caller asked for."""
    x = x if keepdim else x.squeeze(dims)
    x = x if x.ndim else full_tensor(x)  # so that one rank alone can print it
    if not (keepdim and x.ndim):
        x = x.clone()  # autograd allows a view less than it does the dense result
    return cast(x, dtype)

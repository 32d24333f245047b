"""What reductions over the split dim share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import Split, full_tensor, layout_of, rules
from shardplug_ops._local import never_empty, pack, unpack
from shardplug_ops._shapes import split_of, split_once


def reduced_locally(op: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a reduction whose dims are whole on each rank."""
    return rules.along(op, reduces=True, pad=True)


def crosses_ranks(x: Tensor, dims: list[int]) -> bool:
    """Whether reducing `dims` combines the data of several ranks, or might: a grid's does."""
    layout = layout_of(x)
    if layout is None or not x.numel() or not x.ndim:
        return False
    return layout.dim is None or layout.dim in dims


def split_within(x: Tensor, dims: list[int]) -> Tensor | None:
    """Return `x` split on one dim if that is among `dims`. A grid is first cut on one dim."""
    if crosses_ranks(x, dims) and crosses_ranks(x := split_once(x), dims):
        return x
    return None


def by_rank(x: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Each rank's `reduce(local tensor)`, which keeps dims, joined along the split dim.

    Ranks that hold nothing run it too, so that all build the same graph. They run it on ones,
    where a norm has finite second gradients.
    """
    local, dim, split = unpack(x)
    return joined(x, reduce(never_empty(local, dim, 1)), [min(n, 1) for n in split.sizes])


def joined(x: Tensor, part: Tensor, sizes: list[int]) -> Tensor:
    """Gather the first `sizes[rank]` slices of each rank's part, along the split dim of `x`."""
    dim, split = split_of(x)
    parts = Split(zip(sizes, range(len(sizes)), strict=True), split.group)
    return full_tensor(pack(part.narrow(dim, 0, parts.local_size), dim, parts))


def result_dtype(op: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> torch.dtype:
    """Find the dense op's dtype by running it on a tiny tensor, which also refuses bad dtypes."""
    return op(torch.ones((1,) * x.ndim, dtype=x.dtype, device=x.device), *args, **kwargs).dtype


def widened(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Cast `x` to `dtype`. Halves then become float32, in which dense kernels accumulate."""
    x = x if dtype in (None, x.dtype) else x.to(dtype)
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def finished(x: Tensor, dims: list[int], keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Give a result that was computed with `keepdim=True` the shape that the caller asked for."""
    x = x if keepdim else x.squeeze(dims)
    x = x if x.ndim else full_tensor(x)  # so that one rank alone can print it
    if not (keepdim and x.ndim):
        x = x.clone()  # autograd allows a view less than it does the dense result
    return x if dtype in (None, x.dtype) else x.to(dtype)

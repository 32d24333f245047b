"""Maxima, minima, their indices and `topk`. Over the split dim, only candidates travel."""

from typing import Any

import torch
from torch import Tensor

from shardplug import rules
from shardplug_ops._family import Family, Op
from shardplug_ops._local import never_empty, unpack
from shardplug_ops._reducing import (
    by_rank,
    finished,
    joined,
    reduced_locally,
    split_within,
)
from shardplug_ops._shapes import split_of, wrap_dim, wrap_dims

family = Family()


class _Extreme(torch.autograd.Function):
    """`amax` or `amin`. All ties share the gradient equally, however many each rank has.

    With `nan_ties`, NaNs count as ties, as they do for `max` and `min` of a whole tensor.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Op, dims: list[int], nan_ties: bool) -> Tensor:
        best = op(by_rank(x, lambda local: op(local, dims, True)), dims, True)
        ctx.save_for_backward(x, best)
        ctx.dims, ctx.nan_ties = dims, nan_ties
        return best

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, best = ctx.saved_tensors
        ties = (x == best) | x.isnan() if ctx.nan_ties else x == best
        return grad / ties.sum(ctx.dims, keepdim=True) * ties, None, None, None


@family.serves("amax amin", otherwise=reduced_locally)
def _amax(
    op: Op, input: Tensor, dim: Any = (), keepdim: bool = False, nan_ties: bool = False
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if (x := split_within(input, dims)) is None:
        return NotImplemented
    return finished(_Extreme.apply(x, op, dims, nan_ties), dims, keepdim)


@family.serves("aminmax", otherwise=reduced_locally)
def _aminmax(op: Op, input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    if (x := split_within(input, wrap_dims(dim, input.ndim))) is None:
        return NotImplemented
    low, high = (_amax(end, x, dim, keepdim, dim is None) for end in (torch.amin, torch.amax))
    return torch.return_types.aminmax((low, high))


@family.serves("max min", otherwise=reduced_locally)
def _max(
    op: Op, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    largest = op is torch.max
    if isinstance(dim, Tensor) or other is not None:
        return (torch.maximum if largest else torch.minimum)(input, dim if other is None else other)
    if dim is None:
        return _amax(torch.amax if largest else torch.amin, input, nan_ties=True)
    dim = wrap_dim(dim, input.ndim)
    if (x := split_within(input, [dim])) is None:
        return NotImplemented
    local, _, _ = unpack(x)
    values, indices = op(never_empty(local, dim), dim, True)
    best = _best(op, x, values, _global_indices(x, indices))
    return type(op(values, dim))([finished(part, [dim], keepdim) for part in best])


@family.serves("argmax argmin", otherwise=reduced_locally)
def _argmax(op: Op, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if input.dtype is torch.bool or (x := split_within(input.detach(), dims)) is None:
        return NotImplemented
    extreme = torch.max if op is torch.argmax else torch.min
    if dim is not None:
        return extreme(x, dim, keepdim).indices
    # Over all dims: this rank's winner, with its flat index in the whole tensor.
    local, dim, split = unpack(x)
    local = never_empty(local, dim)
    value, flat = extreme(local.flatten(), 0)
    inner = local.shape[dim + 1 :].numel()
    outer, row = flat // inner // local.shape[dim], flat // inner % local.shape[dim]
    index = (outer * split.length + _global_indices(x, row)) * inner + flat % inner
    ones = (1,) * x.ndim
    return finished(_best(extreme, x, value.view(ones), index.view(ones))[1], dims, keepdim)


def _global_indices(x: Tensor, indices: Tensor) -> Tensor:
    """Indices into the local tensor's split dim, as indices into the whole."""
    split = split_of(x)[1]
    if len(split.spans) == 1:  # a table of positions would be as long as a vocabulary
        return indices + split.spans[0][0]
    return never_empty(split.positions(indices.device), 0)[indices]


def _best(op: Op, x: Tensor, values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The best of the ranks' candidates. Of equal ones the first wins, as in dense torch."""
    dim, split = split_of(x)
    sizes = [min(size, 1) for size in split.sizes]
    indices, order = joined(x, indices, sizes).sort(dim)
    best, at = op(joined(x, values, sizes).gather(dim, order), dim, True)
    return best, indices.gather(dim, at)


@family.serves("topk", otherwise=rules.along)
def _topk(
    op: Op, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    dim = wrap_dim(dim, input.ndim)
    if (x := split_within(input, [dim])) is None:
        return NotImplemented
    if not 0 <= k <= x.shape[dim]:
        raise RuntimeError(f"selected index k out of range: {k} of {x.shape[dim]}")
    local, _, split = unpack(x)
    sizes = [min(size, k) for size in split.sizes]
    values, indices = op(local, min(k, local.shape[dim]), dim, largest)
    best, at = op(joined(x, values, sizes), k, dim, largest, sorted)
    return torch.return_types.topk(
        (best, joined(x, _global_indices(x, indices), sizes).gather(dim, at))
    )

"""Maxima, minima, their indices and `topk`. Over the split dim, only candidates travel."""

from typing import Any

import torch
from torch import Tensor

from shardplug import rules, to_local
from shardplug_ops._family import Family, Op
from shardplug_ops._local import never_empty
from shardplug_ops._reducing import (
    by_rank,
    finished,
    gathered,
    padded_local,
    reduced_cuts,
    reduced_locally,
    split_within,
    with_other_cuts,
)
from shardplug_ops._shapes import sharded_layout, wrap_dim, wrap_dims

family = Family()


class _Extreme(torch.autograd.Function):
    """`amax` or `amin`. All ties share the gradient equally, however many each rank has.

    With `nan_ties`, NaNs count as ties, as they do for `max` and `min` of a whole tensor.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Op, dims: list[int], nan_ties: bool) -> Tensor:
        best = by_rank(x, dims, lambda part: op(part, dims, True))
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


def _max_dims(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """With a second tensor, these work element by element."""
    _, *other = rules.tensors_in((args, kwargs))
    rule = rules.elementwise if other else reduced_locally
    return vars(rule(op))["dims"](*args, **kwargs)


@family.serves("max min", otherwise=reduced_locally, dims=_max_dims)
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
    values, indices = found = op(padded_local(x), dim, True)
    best = _best(op, x, [dim], values, _global_indices(x, dim, indices))
    return type(found)([finished(part, [dim], keepdim) for part in best])


@family.serves("argmax argmin", otherwise=reduced_locally)
def _argmax(op: Op, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if input.dtype is torch.bool or (x := split_within(input.detach(), dims)) is None:
        return NotImplemented
    extreme = torch.max if op is torch.argmax else torch.min
    if dim is not None:
        return _max(extreme, x, dim, keepdim).indices
    # Over all dims: this rank's winner, with its flat index in the whole tensor.
    local = padded_local(x)
    value, flat = extreme(local.flatten(), 0)
    index, stride = torch.zeros_like(flat), 1
    for d in reversed(dims):
        index += _global_indices(x, d, flat % local.shape[d]) * stride
        flat, stride = flat // local.shape[d], stride * x.shape[d]
    ones = (1,) * x.ndim
    return finished(_best(extreme, x, dims, value.view(ones), index.view(ones))[1], dims, keepdim)


def _global_indices(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Indices into a dim of the local tensor, as indices into the whole."""
    layout = sharded_layout(x)
    if len(spans := layout.spans(dim)) == 1:  # a table of positions could be a vocabulary long
        return indices + spans[0][0]
    return never_empty(layout.positions(dim, indices.device), 0)[indices]


def _best(op: Op, x: Tensor, dims: list[int], values: Tensor, indices: Tensor) -> list[Tensor]:
    """The best of the ranks' candidates. Of equal ones the first wins, as in dense torch."""
    for dim, split in reduced_cuts(x, dims):
        indices, order = never_empty(gathered(indices, dim, split), dim).sort(dim)
        values, at = op(
            never_empty(gathered(values, dim, split), dim).gather(dim, order), dim, True
        )
        indices = indices.gather(dim, at)
    return [with_other_cuts(part, x, dims) for part in (values, indices)]


@family.serves("topk", otherwise=rules.along)
def _topk(
    op: Op, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    dim = wrap_dim(dim, input.ndim)
    if (x := split_within(input, [dim])) is None:
        return NotImplemented
    if not 0 <= k <= x.shape[dim]:
        raise RuntimeError(f"selected index k out of range: {k} of {x.shape[dim]}")
    local = to_local(x, sharded_layout(x))
    values, at = op(local, min(k, local.shape[dim]), dim, largest)
    indices = _global_indices(x, dim, at)
    for _, split in reduced_cuts(x, [dim]):
        values, at = op(gathered(values, dim, split, k), min(k, split.length), dim, largest, sorted)
        indices = gathered(indices, dim, split, k).gather(dim, at)
    values, indices = (with_other_cuts(part, x, [dim]) for part in (values, indices))
    return torch.return_types.topk((values, indices))

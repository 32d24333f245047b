"""Sums, products, moments, norms and softmax. Over the split dim, only ranks' results travel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import full_tensor, rules
from shardplug_ops._checks import fallible
from shardplug_ops._family import Family, Op
from shardplug_ops._reducing import (
    by_rank,
    cast,
    crosses_ranks,
    finished,
    reduced_locally,
    result_dtype,
    split_within,
    widened,
)
from shardplug_ops._shapes import split_once, wrap_dims

family = Family()
family.rule(rules.composite, "norm F.softmax F.log_softmax F.softmin F.gumbel_softmax")


def _statistic_dims(op: Op, /, *args: Any, **kwargs: Any) -> rules.Dims:
    """The reduced dims may be split too, since only each rank's result travels."""
    dims = vars(reduced_locally(op))["dims"](*args, **kwargs)
    inputs = {
        x: [("reduced", d) if k is None else k for d, k in enumerate(labels)]
        for x, labels in dims.inputs.items()
    }
    coupled = {k for labels in inputs.values() for k in labels if isinstance(k, tuple)}
    return rules.Dims(inputs, dims.output, coupled=coupled)


def _serves_reduction(names: str) -> Callable[[Op], Op]:
    """Register a reduction across the split dim. Where it declines, the op runs locally."""
    return family.serves(names, otherwise=reduced_locally, dims=_statistic_dims)


def _describe_sum(x: Tensor, dims: list[int], keepdim: bool, **options: Any) -> rules.Dims:
    output = [None if d in dims else d for d in range(x.ndim) if keepdim or d not in dims]
    return rules.Dims({x: range(x.ndim)}, output, summed=dims)


_SUMS = {op: rules.lift(op, _describe_sum) for op in (torch.sum, torch.nansum)}


@_serves_reduction("sum nansum")
def _sum(
    op: Op, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if not crosses_ranks(input, dims):
        return NotImplemented
    dtype = result_dtype(op, input, dtype=dtype)
    if dtype is torch.bool:
        return input.any(dims, keepdim)
    wide = widened(input, dtype)
    return cast(_SUMS[op](wide, dims, keepdim, dtype=wide.dtype), dtype)


@_serves_reduction("mean nanmean")
def _mean(
    op: Op, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if not crosses_ranks(input, dims):
        return NotImplemented
    dtype = result_dtype(op, input, dtype=dtype)
    x = widened(input, dtype)
    if op is torch.nanmean:
        mean = x.nansum(dims, keepdim) / (~x.isnan()).sum(dims, keepdim)
    else:
        mean = x.sum(dims, keepdim) / math.prod(x.shape[d] for d in dims)
    return cast(mean, dtype)


@family.serves("count_nonzero")
def _count_nonzero(op: Op, input: Tensor, dim: Any = None) -> Any:
    return (input != 0).sum(dim)


@family.serves("sum_to_size")
def _sum_to_size(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    shape = op(torch.empty(input.shape, device="meta"), *args, **kwargs).shape
    extra = input.ndim - len(shape)
    dims = [d for d, size in enumerate(input.shape) if d < extra or size != shape[d - extra]]
    if not shape:
        return full_tensor(input.sum())
    if not dims:
        return input
    total = input.sum(dims, keepdim=True)
    return total.view(shape) if extra else total


@family.serves("trace")
def _trace(op: Op, input: Tensor) -> Any:
    if input.ndim != 2:
        return NotImplemented
    return input.diagonal().sum(dtype=result_dtype(op, input))


@_serves_reduction("prod")
def _prod(
    op: Op, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if not crosses_ranks(input, dims):
        return NotImplemented
    dtype = result_dtype(op, input, dtype=dtype)
    x = split_once(widened(input, dtype))

    def product(x: Tensor) -> Tensor:
        if dim is None:
            return x.prod(dtype=x.dtype).view((1,) * x.ndim)
        return x.prod(dim, True, dtype=x.dtype)

    if not crosses_ranks(x, dims):
        return op(x, dim, keepdim, dtype=dtype)
    return finished(by_rank(x, dims, product), dims, keepdim, dtype)


@_serves_reduction("all any")
def _logical(op: Op, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if dim in ((), []):
        return (input != 0).to(result_dtype(op, input))
    if (x := split_within(input, dims)) is None:
        return NotImplemented
    return finished(by_rank(x, dims, lambda part: op(part, dims, True)), dims, keepdim)


@family.serves("equal")
def _equal(op: Op, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@family.serves("allclose")
def _allclose(op: Op, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@_serves_reduction("logsumexp special.logsumexp")
def _logsumexp(op: Op, input: Tensor, dim: Any, keepdim: bool = False) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if not crosses_ranks(input, dims) or input.is_complex():
        return NotImplemented
    dtype = result_dtype(op, input, dim)
    x = widened(input, dtype)
    peak = x.detach().amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    return finished((x - peak).exp().sum(dims, keepdim=True).log() + peak, dims, keepdim, dtype)


@_serves_reduction("var std var_mean std_mean")
def _variance(
    op: Op,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dims = wrap_dims(dim, input.ndim)
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    freedom = math.prod(input.shape[d] for d in dims) - correction
    # Here the correction leaves no degrees of freedom. The tensor is then small, and the dense
    # kernel has its own conventions.
    if not crosses_ranks(input, dims) or freedom <= 0:
        return NotImplemented
    dtype = result_dtype(torch.var, input, correction=0)
    # Two passes: the mean of squares less the square of the mean would cancel badly.
    x = widened(input)
    mean = x.mean(dims, keepdim=True)
    gap = x - mean
    if op in (torch.std, torch.std_mean):
        # As a norm, since the gradient of `sqrt` at zero is not finite.
        spread = torch.linalg.vector_norm(gap, dim=dims, keepdim=True) / math.sqrt(freedom)
    else:
        spread = (gap * gap.conj()).real.sum(dims, keepdim=True) / freedom
    spread = finished(spread, dims, keepdim, dtype)
    if op in (torch.var, torch.std):
        return spread
    return spread, finished(mean.clone(), dims, keepdim, input.dtype)


@_serves_reduction("linalg.vector_norm")
def _vector_norm(
    op: Op,
    input: Tensor,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if not crosses_ranks(input, dims):
        return NotImplemented
    real = result_dtype(op, input, ord, dtype=dtype)
    x = split_once(widened(input, dtype))
    if not crosses_ranks(x, dims):
        return op(x, ord, dims, keepdim).to(real)
    if math.isinf(ord):
        norm = (torch.amax if ord > 0 else torch.amin)(x.abs(), dims, keepdim=True)
    elif ord >= 2 and x.requires_grad and torch.is_grad_enabled():
        norm = _root_of_powers(x, ord, dims)
    else:
        add_counts = (lambda counts: counts.sum(dims, keepdim=True)) if ord == 0 else None
        norm = by_rank(x, dims, lambda part: op(part, ord, dims, True), add_counts)
    return finished(norm, dims, keepdim, real)


def _root_of_powers(x: Tensor, ord: float, dims: list[int]) -> Tensor:
    """Take one root of the total. A norm of the ranks' norms has no second gradient at 0."""
    powers = (x * x.conj()).real if ord == 2 else x.abs().pow(ord)
    total = powers.sum(dims, keepdim=True)
    zero = total == 0  # where torch takes the gradient to be zero
    total = total.masked_fill(zero, 1)
    scale = total.detach().nan_to_num(1, 1)  # or the root's derivatives could overflow
    return ((total / scale).pow(1 / ord) * scale.pow(1 / ord)).masked_fill(zero, 0)


@family.serves("linalg.matrix_norm", otherwise=fallible(reduced_locally))  # some norms take an SVD
def _matrix_norm(
    op: Op,
    input: Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    if ord not in ("fro", 1, -1, math.inf, -math.inf) or not crosses_ranks(input, dims):
        return NotImplemented
    result_dtype(op, input, ord, dim, dtype=dtype)  # checks the arguments
    if ord == "fro":
        return torch.linalg.vector_norm(input, 2, dims, keepdim, dtype=dtype)
    summed, compared = reversed(dims) if math.isinf(ord) else dims
    sums = torch.linalg.vector_norm(input, 1, summed, True, dtype=dtype)
    return finished((torch.amax if ord > 0 else torch.amin)(sums, compared, True), dims, keepdim)


@family.serves("linalg.norm")
def _norm(
    op: Op,
    input: Tensor,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    result_dtype(op, input, ord, dim, dtype=dtype)  # checks the arguments
    dims = wrap_dims(dim, input.ndim)
    if ord is not None and len(dims) == 2:
        return torch.linalg.matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return torch.linalg.vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@family.serves("dist")
def _dist(op: Op, input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(input - other, p)


@family.serves("softmax log_softmax special.softmax special.log_softmax", otherwise=rules.along)
def _softmax(op: Op, input: Tensor, dim: int, dtype: Any = None) -> Any:
    if not crosses_ranks(input, wrap_dims(dim, input.ndim)):
        return NotImplemented
    dtype = result_dtype(op, input, dim, dtype=dtype)
    x = widened(input, dtype)
    x = x - x.detach().amax(dim, keepdim=True)
    powers = x.exp()
    total = powers.sum(dim, keepdim=True)
    return cast(x - total.log() if "log" in op.__name__ else powers / total, dtype)

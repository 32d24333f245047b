"""Differences, integrals, distances and other formulas over one or two dims."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import full_tensor, rules
from shardplug.rules import Dims
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import apart_from
from shardplug_ops._shapes import wrap_dim, wrap_dims

family = Family()


@family.serves("F.glu", dims="composite")
def _glu(op: Op, input: Tensor, dim: int = -1) -> Tensor:
    """Nothing moves if each rank holds the same part of both halves."""
    if not input.ndim or input.shape[dim] % 2:
        raise RuntimeError(f"glu cannot halve dim {dim} of the shape {list(input.shape)}")
    op(input.new_zeros(2))  # checks the dtype
    value, gate = input.tensor_split(2, dim)
    return value * gate.sigmoid()


@family.describes("diff")
def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Dims:
    labels = apart_from(input, [wrap_dim(dim, input.ndim)])
    return Dims(dict.fromkeys(rules.tensors_in((input, prepend, append)), labels), labels)


def _integral(y: Tensor, x: Any, dim: int, keepdim: bool) -> Dims:
    # One dim of points lies along `dim`. Any more broadcast with y.
    tensors = [y, x] if isinstance(x, Tensor) and x.ndim > 1 else [y]
    whole = wrap_dim(dim, y.ndim) - y.ndim
    if tensors[-1].ndim > y.ndim:
        return Dims({})
    shapes = ([1 if d == whole else t.shape[d] for d in range(-t.ndim, 0)] for t in tensors)
    output, labels = rules.broadcast(*shapes)
    inputs = {
        t: [None if k == whole else k for k in own] for t, own in zip(tensors, labels, strict=True)
    }
    return Dims(inputs, [label for label in output if keepdim or label != whole], pad=True)


@family.describes("trapezoid trapz")
def _trapezoid(y: Tensor, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Dims:
    return _integral(y, x, dim, keepdim=False)


@family.describes("cumulative_trapezoid")
def _cumulative_trapezoid(y: Tensor, x: Any = None, *, dx: Any = 1, dim: int = -1) -> Dims:
    return _integral(y, x, dim, keepdim=True)


def _slope_dims(input: Tensor, *, dim: list[int], **options: Any) -> Dims:
    labels = apart_from(input, dim)
    return Dims({input: labels}, labels, pad=True)


_slope = rules.lift(torch.gradient, _slope_dims)


@family.serves("gradient")
def _gradient(
    op: Op, input: Tensor, *, spacing: Any = None, dim: Any = None, **options: Any
) -> Any:
    dims = wrap_dims(dim, input.ndim)
    spacing = 1 if spacing is None else spacing
    steps = spacing if isinstance(spacing, Sequence) else [spacing] * len(dims)
    if len(steps) != len(dims) or not dims:
        return NotImplemented
    pairs = zip(steps, dims, strict=True)
    return tuple(_slope(input, spacing=[step], dim=[d], **options)[0] for step, d in pairs)


@family.describes("renorm[_]")
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Dims:
    labels = [*[None] * wrap_dim(dim, input.ndim), "slices"][: input.ndim]
    return Dims({input: labels}, labels)


@family.describes("cdist")
def _cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Dims | None:
    if min(x1.ndim, x2.ndim) < 2:
        return None
    batch, (first, second) = rules.broadcast(x1.shape[:-2], x2.shape[:-2])
    inputs = {x1: [*first, "rows"], x2: [*second, "columns"]}
    # By the number of points, torch picks a kernel whose result is a view.
    large = compute_mode.endswith("if_necessary") and max(x1.shape[-2], x2.shape[-2]) > 25
    by_product = p == 2 and (large or compute_mode == "use_mm_for_euclid_dist")
    view = by_product and bool(x1.numel() and x2.numel())
    return Dims(inputs, [*batch, "rows", "columns"], pad=True, view=view)


@family.serves("pairwise_distance")
def _pairwise_distance(
    op: Op, x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


@family.serves("cosine_similarity")
def _cosine_similarity(op: Op, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    if eps < 0 or not dtype.is_floating_point:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        x = x.to(dtype).expand(shape)
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        # As in torch, the floor changes the value and not the gradient.
        return x / (norm + (norm.clamp(min=eps) - norm).detach())

    return (unit(x1) * unit(x2)).sum(dim)


@family.serves("cov")
def _cov(
    op: Op, input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Any:
    if input.ndim > 2 or input.dtype is torch.bool:
        return NotImplemented
    x = input if input.ndim == 2 else input.reshape(1, input.numel())
    fweights, aweights = rules.map_tensors(full_tensor, (fweights, aweights))
    with torch.no_grad():  # torch checks the weights, and warns of too few observations
        op(input.new_zeros(x.shape[1]), correction=correction, fweights=fweights, aweights=aweights)
    weights = input.new_ones(x.shape[1], dtype=torch.int64) if fweights is None else fweights
    weights = weights if aweights is None else weights * aweights
    total = weights.sum()
    x = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (x @ (x * weights).T.conj() / (total - lost).clamp(min=0)).squeeze()


@family.serves("corrcoef")
def _corrcoef(op: Op, input: Tensor) -> Any:
    if input.is_complex():
        return NotImplemented
    cov = input.cov()
    if not cov.ndim:
        return cov / cov
    deviations = cov.diagonal().sqrt()
    return (cov / deviations.unsqueeze(1) / deviations).clamp(-1, 1)


@family.serves("kron")
def _kron(op: Op, input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    pairs = list(zip(*([1] * (ndim - x.ndim) + list(x.shape) for x in (input, other)), strict=True))
    left = input.reshape([size for m, _ in pairs for size in (m, 1)])
    right = other.reshape([size for _, n in pairs for size in (1, n)])
    return (left * right).reshape([m * n for m, n in pairs]).clone()


@family.serves("cartesian_prod")
def _cartesian_prod(op: Op, *tensors: Tensor) -> Any:
    if any(x.ndim != 1 or x.dtype is not tensors[0].dtype for x in tensors):
        return NotImplemented
    if len(tensors) == 1:
        return tensors[0]
    shape = [len(x) for x in tensors]
    spread = [
        x.view(len(x), *[1] * (len(shape) - at - 1)).expand(shape) for at, x in enumerate(tensors)
    ]
    return torch.stack([x.flatten() for x in spread], 1)

"""What ranks compare in place of a whole tensor: an exact checksum, or a fingerprint.

A fingerprint is a few random projections: sums of the elements, weighted by position. Two are about
as far apart as their tensors, so a reordered batch shows, and a last-bit difference does not.
"""

import ctypes
import functools
import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from shardplug import _streams, _torch

_STEP_BYTES = 2**24  # `string_at` copies what it reads, and cannot read 2 GB at once
_PROJECTIONS = 8
_ODD = 0x2545F4914F6CDD1D  # a product with it, which wraps around, spreads an integer's bits
_SIDE = 1024  # the elements are weighted as a matrix with this many columns, and at most such rows
LENGTH = 2 * _PROJECTIONS + 2
"""The projections of the finite values and of the others, the norm, and the tolerance."""


def can_read(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor or parameter that has values."""
    ordinary = type(x).__torch_function__ is Parameter.__torch_function__ or type(x) is Tensor
    wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    # While `compile_module` runs, a parameter with a layout and no memory stands for each shard.
    if not ordinary or wrapper or "_layout" in vars(x):
        return False
    return x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def checksum(x: Tensor) -> str:
    """Describe a plain tensor by its dtype, its shape and the CRC-32 of its values.

    The text does not depend on the tensor's strides or device, so ranks can compare it.
    """
    if "_layout" in vars(x):
        raise TypeError("checksum takes a plain tensor. Pass x.local_tensor() or full_tensor(x)")
    # The spot checks call this with cold caches, where any torch op is slow. So the memory is
    # read in place whenever it holds exactly the values.
    in_order = type(x) in (Tensor, Parameter) and x.is_cpu and x.is_contiguous()
    if not in_order or x.is_conj() or x.is_neg() or _torch.is_lazy_zeros(x):
        x = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
    crc, size = 0, x.nbytes
    for at in range(0, size, _STEP_BYTES):
        crc = zlib.crc32(ctypes.string_at(x.data_ptr() + at, min(_STEP_BYTES, size - at)), crc)
    return f"{x.dtype} {list(x.shape)} with checksum {crc:08x}"


def digest(x: Tensor, before: Tensor | None) -> Tensor:
    """An int64 hash of the integers in `x`, and of those `before` it, on their device."""
    places = torch.arange(1, x.numel() + 1, device=x.device)
    mixed = torch.add(x.flatten(), places, alpha=_ODD).mul_(_ODD)
    total = (mixed >> 32).mul_(mixed).sum()
    return total if before is None else total.add_(before, alpha=_ODD)


def fingerprint(x: Tensor) -> Tensor:
    """`LENGTH` float64 values on the device of `x`. The host does not wait for them."""
    tolerance = _tolerance(x)
    x = _thinned(x.detach())
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()
    rows = -(-len(flat) // _SIDE)
    values = flat.new_zeros((2, rows * _SIDE), dtype=torch.float64)
    finite, others = values[:, : len(flat)]
    torch.nan_to_num(others.copy_(flat), 0, 0, 0, out=finite)
    others.sub_(finite).nan_to_num_(1, 2, 3)
    across, down = _weights(x.device)
    sums = (values.view(2, rows, _SIDE) @ across).mul_(down[:rows]).sum(1)
    return torch.cat([sums.view(-1), finite.norm()[None], sums.new_full((1,), tolerance)])


def difference(one: Sequence[float], other: Sequence[float]) -> str | None:
    """How the tensors of two fingerprints differ, or None if rounding explains it."""
    values, others = slice(_PROJECTIONS), slice(_PROJECTIONS, 2 * _PROJECTIONS)
    if math.dist(one[others], other[others]) > 1e-6:
        return "in its NaNs or infinities"
    norm, tolerance = map(max, one[-2:], other[-2:])
    distance = math.dist(one[values], other[values]) / math.sqrt(_PROJECTIONS)
    if distance > tolerance * norm:
        return f"by about {distance / norm:.2g} of its norm" if norm else "in its values"
    return None


def _tolerance(x: Tensor) -> float:
    """The relative difference that other kernels, on another device or in a graph, may cause."""
    if not (x.is_floating_point() or x.is_complex()):
        return 1e-12
    dtypes, kind = [x.dtype], x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtypes.append(torch.get_autocast_dtype(kind))
    if not x.is_cpu:
        dtypes.append(torch.float16)  # TF32 products have its precision
    return max(3e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def _thinned(x: Tensor) -> Tensor:
    """Every second slice of the longest dim, until few enough elements are left."""
    while x.numel() > _SIDE**2 // 2:
        x = x.movedim(x.shape.index(max(x.shape)), -1)[..., ::2]
    return x


@functools.cache
def _weights(device: torch.device) -> tuple[Tensor, ...]:
    """The weights of columns and of rows, with a variance of 1. The global generator is spared."""
    weights = torch.empty(2, _SIDE, _PROJECTIONS, dtype=torch.float64, device="cpu")
    weights.uniform_(-math.sqrt(3), math.sqrt(3), generator=torch.Generator().manual_seed(0))
    return _streams.upload(weights, device).unbind()

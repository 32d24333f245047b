"""Fourier transforms, which run along the dims that they do not transform."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import rules
from shardplug.rules import Dims
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import apart_from, leading
from shardplug_ops._shapes import wrap_dim, wrap_dims

family = Family()


def _names(suffix: str) -> str:
    return " ".join(f"fft.{kind}fft{suffix}" for kind in ("", "i", "r", "ir", "h", "ih"))


family.rule(rules.along, f"{_names('')} {_names('2')}", pad=True)


@family.describes(_names("n"))
def _fftn(input: Tensor, s: Any = None, dim: Any = None, norm: Any = None) -> Dims:
    if dim is None and s is not None:
        dim = range(-len(torch.Size([s] if isinstance(s, int) else s)), 0)
    labels = apart_from(input, wrap_dims(dim, input.ndim))
    return Dims({input: labels}, labels, pad=True)


@family.serves("fft.fftshift fft.ifftshift")
def _shift(op: Op, input: Tensor, dim: Any = None) -> Any:
    if not input.ndim:
        return NotImplemented
    given = dim if isinstance(dim, Sequence) and dim else wrap_dims(dim, input.ndim)
    dims, sign = [wrap_dim(d, input.ndim) for d in given], 1 if op is torch.fft.fftshift else -1
    return input.roll([sign * (input.shape[d] // 2) for d in dims], dims)


@family.describes("stft VF.stft")
def _stft(input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    return Dims({input: leading(input, 1)}, [0], pad=True)


@family.describes("istft")
def _istft(input: Tensor, *args: Any, **kwargs: Any) -> Dims:
    return Dims({input: leading(input, 2)}, [0], pad=True)

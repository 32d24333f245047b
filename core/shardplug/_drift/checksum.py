"""The checksum by which ranks compare plain tensors bit for bit."""

import ctypes
import zlib

import torch
from torch import Tensor
from torch.nn import Parameter

from shardplug import _torch

_STEP_BYTES = 2**24  # `string_at` copies what it reads, and cannot read 2 GB at once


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

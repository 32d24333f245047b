"""What indexing and embeddings share: checking indices, and rows that one rank supplies."""

import hashlib

import torch
from torch import Tensor

from shardplug import Group, PartialTensor, ShardedTensor, full_tensor


def check_indices(what: str, index: Tensor, low: int, size: int, group: Group) -> None:
    """Raise on every rank if an index is out of range, or if plain indices differ between ranks."""
    sharded = isinstance(index, ShardedTensor)
    local = index.local_tensor() if isinstance(index, ShardedTensor) else index
    if local.is_meta:
        return
    with group.agreeing(what) as facts:
        for value in map(int, local.aminmax()) if local.numel() else ():
            if not low <= value < size:
                raise IndexError(f"{what}: index {value} is out of range for the size {size}")
        if not sharded:
            facts[_SAME] = checksum(local)


_SAME = "the indices (a plain tensor must be the same on every rank; for others, use from_local)"


def checksum(index: Tensor) -> str:
    """A short text that differs between different integer tensors."""
    digest = hashlib.sha1(index.cpu().numpy().tobytes()).hexdigest()[:12]
    return f"the shape {list(index.shape)} with checksum {digest}"


def from_owners(values: Tensor, held: Tensor, group: Group) -> Tensor:
    """A tensor of which each element comes from the one rank where `held` is true."""
    if values.dtype is torch.bool:
        return full_tensor(from_owners(values.to(torch.uint8), held, group)).bool()
    # Adding -0.0 changes nothing, not even the sign of a zero.
    return PartialTensor.from_local(values.masked_fill(~held, -0.0), group)


def with_a_slice(local: Tensor, dim: int) -> Tensor:
    """`local`, or one slice of zeros joined to it if it is empty along `dim`, as kernels want."""
    if local.shape[dim]:
        return local
    shape = list(local.shape)
    shape[dim] = 1
    return torch.cat([local, local.new_zeros(shape)], dim)

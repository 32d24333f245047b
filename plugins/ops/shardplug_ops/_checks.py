"""Checks of tensors' values that pass or fail on every rank alike.

A kernel that finds a bad index raises only on the rank that holds it, which breaks the group.
"""

import torch
from torch import Tensor

from shardplug import ShardedTensor, layout_of


def first_outside(x: Tensor, low: float, high: float) -> float | None:
    """An element that is not in `low` to `high` inclusive, if any. One all-reduce if sharded."""
    if x.is_meta:
        return None
    local = (x.local_tensor() if isinstance(x, ShardedTensor) else x).detach()
    if not local.is_floating_point():
        local = local.long()  # a bound may not fit in a narrow type
    outside = ~((local >= low) & (local <= high))
    if (layout := layout_of(x)) is None:
        return local[outside][0].item() if outside.any() else None
    if not layout.group.all_reduce(outside.sum().view(1)).item():
        return None
    return next(
        value for found in layout.group.exchange(local[outside][:1].tolist()) for value in found
    )


def check_index(
    index: Tensor, dim: int, size: int, error: type[Exception], negative: bool = False
) -> None:
    """Raise `error` unless all of `index` lies in a dim of this size."""
    if index.dtype not in (torch.int32, torch.int64) and index.numel():
        raise error(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
    if (bad := first_outside(index, -size * negative, size - 1)) is not None:
        raise error(f"index {bad} is out of bounds for dimension {dim} with size {size}")

"""The check that a sharder makes before it puts a sharded tensor in a parameter's place."""

from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._patches import ddp
from shardplug._runtime import group_of
from shardplug._tensor.placing import CONVERT, special_kind
from shardplug._tensor.sharded import owning_groups


def check_shardable(tensor: Tensor, name: str, process_group: Any = None) -> None:
    """Raise if a parameter or buffer cannot be replaced by one that is sharded over this group."""
    start = f"cannot shard {name!r}"
    if axes := owning_groups(tensor):
        group = group_of(process_group)
        if any(axis is not group and len({*axis.ranks} & {*group.ranks}) > 1 for axis in axes):
            raise ValueError(f"{start}: it is already sharded over another process group")
    if kind := special_kind(tensor):
        raise ValueError(f"{start}: it is {kind}, and only dense tensors can be sharded. {CONVERT}")
    if _torch.has_hooks(tensor):
        raise ValueError(f"{start}: it would lose its gradient hooks. Register them afterwards")
    if ddp.is_held(tensor):
        raise RuntimeError(f"{start}: DistributedDataParallel holds it. Shard first, then wrap")

"""From the shards that a spec gives to the cut or the boxes of a layout."""

import copy
from collections.abc import Sequence

import torch

from shardplug._layout.boxes import Box
from shardplug._layout.metadata import ShardMetadata
from shardplug._layout.ranks import Ranks
from shardplug._layout.specs import ShardingSpec
from shardplug._layout.split import Split


def on_dim(spec: ShardingSpec, dim: int | None) -> ShardingSpec:
    """A spec that names the dim which it cuts, made to name another."""
    if dim is None or getattr(spec, "dim", dim) == dim:
        return spec
    moved = copy.copy(spec)
    object.__setattr__(moved, "dim", dim)  # it may be a frozen dataclass
    return moved


def boxes_of(shards: Sequence[ShardMetadata], group: Ranks) -> list[Box]:
    """The shards as sorted boxes. Raises if a placement names a wrong rank or device."""
    within = {rank: index for index, rank in enumerate(group.ranks)}
    devices: dict[int, torch.device] = {}
    boxes = []
    for index, shard in enumerate(shards):
        rank, device = shard.placement.rank(), shard.placement.device()
        if rank not in within:
            raise ValueError(
                f"shard {index}, {shard}, is placed on rank {rank}, which is not in the process "
                f"group: its global ranks are {list(group.ranks)}"
            )
        if device and devices.setdefault(rank, device) != device:
            raise ValueError(
                f"shard {index}, {shard}, gives rank {rank} a second device beside "
                f"{devices[rank]}: a rank keeps all its shards of a tensor on one device"
            )
        if device and device.type != next(iter(devices.values())).type:
            raise ValueError(f"shard {index}, {shard}, is on another type of device than the rest")
        boxes.append(Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes), within[rank]))
    return sorted(boxes)


def simplest_cut(
    boxes: list[Box], shape: Sequence[int], hint: object, group: Ranks
) -> tuple[tuple[int, Split]] | tuple[Box, ...]:
    """The one cut that the boxes make, if they cut only one dim. Otherwise the boxes, as a grid.

    If they cut no dim at all, `hint` chooses it. That is the dim which the spec names.
    """
    filled = [box for box in boxes if 0 not in box.sizes]
    for candidates in (boxes, filled):
        cut = {d for box in candidates for d, size in enumerate(shape) if box.sizes[d] != size}
        if shape and len(cut) <= 1:
            dim = cut.pop() if cut else hint % len(shape) if isinstance(hint, int) else 0
            split = Split([(box.sizes[dim], box.rank) for box in candidates], group)
            # A tensor with no elements passes `check_tiling` even if the runs do not add up.
            return ((dim, split if split.length == shape[dim] else Split.even(shape[dim], group)),)
    return tuple(filled)

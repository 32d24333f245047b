"""`shard_tensor`, which cuts one rank's tensor and sends each rank its part."""

from typing import Any

import torch
from torch import Tensor

from shardplug._collectives.axes import mesh_of
from shardplug._layout.layout import Layout
from shardplug._layout.specs import ShardingSpec
from shardplug._runtime import group_of
from shardplug._tensor import moves
from shardplug._tensor.placing import agreed_layout
from shardplug._tensor.sharded import ShardedTensor, layout_of, owning_groups, tag, to_local
from shardplug.errors import MismatchError


def shard_tensor(
    tensor: Tensor, sharding_spec: ShardingSpec, src_rank: int | None = 0, process_group: Any = None
) -> ShardedTensor:
    """Return a sharded copy of `src_rank`'s tensor, as a new leaf with the same `requires_grad`.

    The other ranks pass a tensor of the same shape and dtype, which may be on the meta device.
    With `src_rank=None`, each rank cuts its own copy and no data is sent. A sharded tensor keeps
    its cuts over other groups, which must make a mesh with this one.
    """
    own, axes = layout_of(tensor), owning_groups(tensor)
    if process_group is None and axes:
        process_group = own.group if own else axes[0]
    group = group_of(process_group)
    mesh_of("shard a tensor again", (*axes, group))
    # With a source, the tensor goes to that rank's type of device.
    here = getattr(tensor, "device", None) if src_rank is None or group in axes else None
    cut = agreed_layout("shard_tensor", tensor, sharding_spec, group, here, src_rank=src_rank)
    layout = own.cut_by(sharding_spec, group) if own and own.without(group) else cut
    with torch.no_grad():
        if src_rank is None or group in axes:
            local = to_local(tensor, layout).to(cut.local_device(tensor.device), copy=True)
        else:
            local = _scattered(to_local(tensor, own), layout.line(group), src_rank, cut)
        return tag(local.contiguous().requires_grad_(tensor.requires_grad), layout)


def _scattered(tensor: Tensor, layout: Layout, src_rank: int, placed: Layout) -> Tensor:
    """This rank's part of `src_rank`'s plain tensor, on the device that `placed` names."""
    group = layout.group
    kinds = group.exchange(tensor.device.type)
    if (kind := kinds[src_rank]) == "meta" and set(kinds) != {"meta"}:
        raise MismatchError(
            f"shard_tensor: src_rank {src_rank} has no values to send, as its tensor is on "
            f"the meta device. The ranks' devices are {kinds}"
        )
    here = tensor.device if tensor.device.type == kind else torch.device(kind)
    source = Layout.owned(tensor.shape, src_rank, group)
    if group.rank != src_rank:
        tensor = torch.empty(source.local_shape, dtype=tensor.dtype, device=here)
    return moves.redistribute(tensor.to(placed.local_device(here)), source, layout)

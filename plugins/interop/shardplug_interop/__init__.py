"""Conversions to and from DTensor and the ShardedTensor of `torch.distributed._shard`.

Those parts of torch are slow to import, so each function imports what it needs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

import shardplug
from shardplug import ChunkShardingSpec, Layout, ShardedTensor, ShardMetadata

__all__ = ["from_dtensor", "from_torch_sharded", "to_dtensor", "to_torch_sharded"]


def to_dtensor(x: ShardedTensor, device_mesh: Any = None) -> Any:
    """Convert to a DTensor, differentiably. It aliases `x` if `x` is split as by `torch.chunk`.

    One dimension of `device_mesh` must have the ranks of `x`. It is replicated along the others.
    """
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    own = _layout("to_dtensor", x)
    group, mesh = own.group, device_mesh
    if mesh is None:
        mesh = DeviceMesh.from_group(group.process_group, x.device.type)
    _expect("device_mesh", mesh, DeviceMesh)
    lines = [_ranks_along(mesh, [d]) for d in range(mesh.ndim)]
    if list(group.ranks) not in lines:
        raise ValueError(
            f"no dimension of {mesh} has the tensor's ranks, {list(group.ranks)}, in that order"
        )
    placements: list[Any] = [Replicate()] * mesh.ndim
    if not own.shape:
        return DTensor.from_local(shardplug.full_tensor(x), mesh, placements)
    placements[lines.index(list(group.ranks))] = Shard(own.dim or 0)
    layout = Layout.of(ChunkShardingSpec(own.dim or 0, group.ranks), own.shape, group)
    strides = own.strides if layout.bare is own.bare else layout.strides
    local = shardplug.to_local(x, layout)
    return DTensor.from_local(local, mesh, placements, shape=own.shape, stride=strides)


def from_dtensor(x: Any, process_group: Any = None) -> Tensor:
    """Alias a DTensor as a ShardedTensor, or a plain tensor if it is replicated. Differentiable.

    Shards along several mesh dimensions need a group of exactly their ranks: by default the world.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = _expect("from_dtensor", x, DTensor).device_mesh
    placements = [p if type(p) is Shard else Replicate() for p in x.placements]
    # The tensor dim that each mesh dimension splits. Those of size 1 are dropped if others remain.
    cuts = {d: p.dim for d, p in enumerate(placements) if isinstance(p, Shard)}
    cuts = {d: dim for d, dim in cuts.items() if mesh.size(d) > 1} or dict([*cuts.items()][:1])
    ranks = _ranks_along(mesh, list(cuts))
    if tuple(placements) != tuple(x.placements):
        x = x.redistribute(mesh, placements)
    if not cuts:
        return x.to_local()
    if process_group is None and len(cuts) == 1:
        process_group = mesh.get_group(*cuts)
    group = shardplug.group_of(process_group)
    if sorted(ranks) != sorted(group.ranks):
        raise ValueError(
            f"the DTensor's shards are on the ranks {ranks}, so it needs a process_group of those, "
            f"not of {list(group.ranks)}"
        )
    shards, places = [], itertools.product(*(range(mesh.size(d)) for d in cuts))
    for rank, place in zip(ranks, places, strict=True):
        offsets, sizes = [0] * x.ndim, list(x.shape)
        for (d, dim), index in zip(cuts.items(), place, strict=True):
            step = -(-sizes[dim] // mesh.size(d))
            start = min(index * step, sizes[dim])
            offsets[dim], sizes[dim] = offsets[dim] + start, min(step, sizes[dim] - start)
        shards.append(ShardMetadata(offsets, sizes, rank))
    chunks = ChunkShardingSpec(next(iter(cuts.values())), ranks)
    layout = Layout.of(
        chunks if len(cuts) == 1 else shardplug.EnumerableShardingSpec(shards), x.shape, group
    )
    local = x.to_local()
    if not local.numel():  # the two libraries give an empty local tensor different shapes
        local = local.reshape(layout.local_shape)
    return shardplug.from_layout(local, layout.with_strides(x.stride()).fresh)


def to_torch_sharded(x: ShardedTensor) -> Any:
    """Convert to the ShardedTensor of `torch.distributed._shard`, which has no autograd.

    Contiguous shards are aliased, and the others are copied.
    """
    from torch.distributed._shard import sharded_tensor as api

    layout = _layout("to_torch_sharded", x)
    if not x.numel() or not x.ndim:
        raise ValueError(f"torch's ShardedTensor cannot have the shape {list(x.shape)}")
    group, held = layout.group, layout.pieces(x.local_tensor().detach())
    devices = group.exchange(str(x.device))
    shards, local = [], []
    for box in layout.boxes:
        placement = f"rank:{group.ranks[box.rank]}/{devices[box.rank]}"
        shards.append(api.ShardMetadata(list(box.offsets), list(box.sizes), placement))
        if box in held:
            data = held[box].contiguous().requires_grad_(x.requires_grad)
            local.append(api.Shard(data, shards[-1]))
    pinned = bool(local) and x.is_cpu and local[0].tensor.is_pinned()
    properties = api.TensorProperties(x.dtype, requires_grad=x.requires_grad, pin_memory=pinned)
    metadata = api.ShardedTensorMetadata(shards, x.shape, properties)
    build = api.ShardedTensor._init_from_local_shards_and_global_metadata  # it sends nothing
    return build(local, metadata, group.process_group)


def from_torch_sharded(x: Any) -> ShardedTensor:
    """Convert the ShardedTensor of `torch.distributed._shard` to a new leaf.

    It is an alias on ranks that hold one shard. Several are copied into one local tensor.
    """
    from torch.distributed._shard import sharded_tensor as api

    metadata = _expect("from_torch_sharded", x, api.ShardedTensor).metadata()
    dtype, needs_grad = metadata.tensor_properties.dtype, metadata.tensor_properties.requires_grad

    def ours(shard: Any) -> ShardMetadata:
        return ShardMetadata(shard.shard_offsets, shard.shard_sizes, str(shard.placement))

    shards = [
        shardplug.Shard(shard.tensor.detach().requires_grad_(needs_grad), ours(shard.metadata))
        for shard in x.local_shards()
    ]
    properties = shardplug.TensorProperties(dtype, requires_grad=needs_grad)
    listed = list(map(ours, metadata.shards_metadata))
    whole = shardplug.ShardedTensorMetadata(listed, metadata.size, properties)
    return shardplug.init_from_local_shards(shards, whole, process_group=x._process_group)


def _layout(what: str, x: ShardedTensor) -> Layout:
    layout = shardplug.layout_of(_expect(what, x, ShardedTensor))
    assert layout is not None
    return layout


def _expect(what: str, value: Any, kind: type) -> Any:
    """Return `value` if it is a `kind`. The error names each library, as class names repeat."""
    if not isinstance(value, kind):
        names = (f"{k.__module__.partition('.')[0]}'s {k.__name__}" for k in (kind, type(value)))
        raise TypeError("{} needs {}, not {}".format(what, *names))
    return value


def _ranks_along(mesh: Any, dims: Sequence[int]) -> list[int]:
    """Return the ranks whose place in the mesh differs from this one's only in `dims`."""
    if (here := mesh.get_coordinate()) is None:
        raise ValueError(f"rank {dist.get_rank()} is not in {mesh}")
    index = tuple(slice(None) if dim in dims else at for dim, at in enumerate(here))
    return mesh.mesh[index].flatten().tolist()

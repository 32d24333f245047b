"""Conversions to and from DTensor and the ShardedTensor of `torch.distributed._shard`.

Those parts of torch are slow to import, so each function imports what it needs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

import shardplug
from shardplug import ChunkShardingSpec, Group, Layout, ShardedTensor, ShardMetadata
from shardplug.errors import MeshError

__all__ = ["from_dtensor", "from_torch_sharded", "to_dtensor", "to_torch_sharded"]


def to_dtensor(x: Tensor, device_mesh: Any = None) -> Any:
    """Convert to a DTensor, differentiably. It aliases `x` if DTensor can cut a tensor that way.

    `device_mesh` needs a dimension with the ranks of each axis of `x`, and by default has only
    those. The result is replicated along the others. A pending sum is taken.
    """
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

    from shardplug_interop._placements import Axis, nearest

    if isinstance(x, shardplug.PartialTensor):
        own, groups = None, shardplug.pending_groups(x)
    else:
        groups = (own := _layout("to_dtensor", x)).groups
    mesh = _mesh_of(groups, x.device.type) if device_mesh is None else device_mesh
    _expect("device_mesh", mesh, DeviceMesh)
    axes = {at: Axis(group, group.ranks) for at, group in _dims_of(groups, mesh).items()}
    if own is None or not own.shape:
        return DTensor.from_local(shardplug.full_tensor(x), mesh, [Replicate()] * mesh.ndim)
    shards, layout = nearest(own, axes)
    placements = [shards.get(at, Replicate()) for at in range(mesh.ndim)]
    strides = own.strides if layout.bare is own.bare else layout.strides
    local = shardplug.to_local(x, layout)
    return DTensor.from_local(local, mesh, placements, shape=own.shape, stride=strides)


def from_dtensor(x: Any, process_group: Any = None) -> Tensor:
    """Alias a DTensor as a ShardedTensor, or a plain tensor if it is replicated. Differentiable.

    The result has one axis: the mesh dimension that shards it, or for several, `process_group`.
    To get an axis for each instead, pass its `device_mesh`, or a list of groups with those ranks.
    """
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    from shardplug_interop._placements import SHARDS, Axis, layout_for

    mesh = _expect("from_dtensor", x, DTensor).device_mesh
    if isinstance(process_group, DeviceMesh) and process_group.ndim > 1:
        process_group = process_group.get_all_groups()
    one_axis = not isinstance(process_group, list | tuple)
    kinds = (Shard,) if one_axis else SHARDS
    placements = [p if type(p) in kinds else Replicate() for p in x.placements]
    shards = {at: p for at, p in enumerate(placements) if type(p) in kinds}
    # Mesh dimensions of size 1 are dropped if others remain.
    shards = {at: p for at, p in shards.items() if mesh.size(at) > 1} or dict([*shards.items()][:1])
    lines = {at: _ranks_along(mesh, [at]) for at in range(mesh.ndim)}
    if not shards:
        layout = None
    elif one_axis:
        if process_group is None and len(shards) == 1:
            process_group = mesh.get_group(*shards)
        layout = _on_one_axis(x, shards, shardplug.group_of(process_group))
    else:
        given = [shardplug.group_of(each) for each in process_group]
        axes = {at: Axis(_group_with(lines[at], given), lines[at]) for at in shards}
        if [type(p) for p in shards.values()] == [Shard]:  # so that it has a spec
            layout = _on_one_axis(x, shards, next(iter(axes.values())).group)
        else:
            layout = layout_for(x.shape, shards, axes)
    if tuple(placements) != tuple(x.placements):
        x = x.redistribute(mesh, placements)
    local = x.to_local()
    if layout is None:
        return local
    if not local.numel():  # the two libraries give an empty local tensor different shapes
        local = local.reshape(layout.local_shape)
    return shardplug.from_layout(local, layout.with_strides(x.stride()).fresh)


def _on_one_axis(x: Any, placements: dict[int, Any], group: Group) -> Layout:
    """The layout of a DTensor's shards in one group. `placements` are `Shard`s, by mesh dim."""
    mesh = x.device_mesh
    ranks = _ranks_along(mesh, list(placements))
    _group_with(ranks, [group])
    if len(placements) == 1:
        return Layout.of(ChunkShardingSpec(placements[min(placements)].dim, ranks), x.shape, group)
    shards, places = [], itertools.product(*(range(mesh.size(at)) for at in placements))
    for rank, place in zip(ranks, places, strict=True):
        offsets, sizes = [0] * x.ndim, list(x.shape)
        for (at, placement), index in zip(placements.items(), place, strict=True):
            dim = placement.dim
            step = -(-sizes[dim] // mesh.size(at))
            start = min(index * step, sizes[dim])
            offsets[dim], sizes[dim] = offsets[dim] + start, min(step, sizes[dim] - start)
        shards.append(ShardMetadata(offsets, sizes, rank))
    return Layout.of(shardplug.EnumerableShardingSpec(shards), x.shape, group)


def _group_with(ranks: list[int], groups: Sequence[Group]) -> Group:
    """The group that has these ranks, in any order."""
    for group in groups:
        if sorted(group.ranks) == sorted(ranks):
            return group
    others = " or ".join(str(list(group.ranks)) for group in groups)
    raise ValueError(
        f"the DTensor's shards are on the ranks {ranks}, so it needs a process_group of those, "
        f"not of {others}"
    )


def _mesh_of(groups: Sequence[Group], device_type: str) -> Any:
    """A DeviceMesh with these axes as its dimensions. It makes no new process group."""
    from torch.distributed.tensor import DeviceMesh

    if not groups:
        raise ValueError("to_dtensor needs a device_mesh for a sum that has been taken")
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0].process_group, device_type)
    ranks: Any = groups[-1].ranks
    for group in reversed(groups[:-1]):  # a rank knows only the lines that go through it
        ranks = group.exchange(ranks)
    names = tuple(f"axis {at}" for at in range(len(groups)))
    process_groups = [group.process_group for group in groups]
    return DeviceMesh.from_group(process_groups, device_type, ranks, mesh_dim_names=names)


def _dims_of(groups: Sequence[Group], mesh: Any) -> dict[int, Group]:
    """The groups by the mesh dimension that has their ranks, in the order of the mesh."""
    lines, found = [tuple(_ranks_along(mesh, [at])) for at in range(mesh.ndim)], {}
    for group in groups:
        dims = [at for at, line in enumerate(lines) if line == group.ranks and at not in found]
        if not dims:
            raise ValueError(
                f"no dimension of {mesh} has the tensor's ranks, {list(group.ranks)}, in that order"
            )
        found[dims[0]] = group
    return dict(sorted(found.items()))


def to_torch_sharded(x: ShardedTensor) -> Any:
    """Convert to the ShardedTensor of `torch.distributed._shard`, which has no autograd.

    Contiguous shards are aliased, and the others are copied.
    """
    from torch.distributed._shard import sharded_tensor as api

    layout = _layout("to_torch_sharded", x)
    if len(layout.groups) > 1:
        raise MeshError(
            f"torch's ShardedTensor is split over one process group, but this tensor has "
            f"{len(layout.groups)} axes. Use to_dtensor, or keep one axis with unshard(x, *others)"
        )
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


def _layout(what: str, x: Tensor) -> Layout:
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

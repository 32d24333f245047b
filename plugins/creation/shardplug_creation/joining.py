"""Makes a sharded tensor from pieces that the ranks already hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import (
    EnumerableShardingSpec,
    Layout,
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardingSpec,
    TensorProperties,
    from_layout,
    group_of,
)
from shardplug_creation import pieces
from shardplug_creation.sizes import read_size


def from_local(
    tensor: Tensor,
    dim: int | ShardingSpec,
    process_group: Any = None,
    *,
    size: Sequence[int] | None = None,
) -> ShardedTensor:
    """Join the ranks' tensors along `dim`, in rank order, without moving them. Differentiable.

    The pieces may differ in size along `dim`. A contiguous piece is aliased, not copied. In place
    of a dim, pass a spec and the whole tensor's `size`: each piece is then its rank's local tensor.
    """
    group = group_of(process_group)
    refused = pieces.not_plain(tensor)
    tracked = not refused and tensor.requires_grad and torch.is_grad_enabled()
    along = "a spec" if isinstance(dim, ShardingSpec) or size is not None else dim
    reports = group.exchange(
        refused or [list(tensor.shape), tensor.dtype, tensor.device.type, along, tracked]
    )
    if group.spot_checks:
        group.spot_checks.has_local_data = True
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise TypeError(f"from_local needs a plain tensor, but rank {rank} passed {report}")
    shapes, dtypes, kinds, dims, tracking = zip(*reports, strict=True)
    # A piece with nothing in it, such as torch.tensor([]), takes its shape and type from the rest.
    filled = [rank for rank, shape in enumerate(shapes) if shape != [0]]
    tensor = pieces.on_common_device("from_local", tensor, shapes, kinds)
    if group.rank not in filled:
        tensor = tensor.to(pieces.dtype_named(dtypes[filled[0] if filled else 0]))
    if "a spec" in dims:
        with group.agreeing("from_local") as facts:
            whole = read_size((size,))
            if not isinstance(dim, ShardingSpec) or None in whole:
                raise TypeError(
                    "from_local takes either a dim, or a shardplug.ShardingSpec and the `size` of "
                    f"the whole tensor, not {dim!r} and size={size!r}"
                )
            layout = Layout.of(dim, whole, group, TensorProperties.create_from_tensor(tensor))
            tensor = pieces.as_local_tensor(tensor, layout)
            facts.update(pieces.layout_facts(tensor, layout))
    else:
        layout = pieces.joined_layout(shapes, dtypes, dims, filled, group)
        tensor = tensor if group.rank in filled else tensor.view(layout.local_shape)
    if not tracked and any(tracking):
        # Otherwise this rank would miss the collectives of the backward pass.
        tensor = tensor.detach().requires_grad_().clone()
    return from_layout(tensor, layout)


def init_from_local_shards(
    local_shards: Sequence[Shard],
    *global_size: Any,
    process_group: Any = None,
    sharding_spec: ShardingSpec | None = None,
) -> ShardedTensor:
    """Copy the ranks' shards into a new leaf. By default its size is the least that holds them.

    If a size is None, the offsets are ignored, and the shards are joined along dim 0 in rank order.
    In place of the size, pass the tensor's `ShardedTensorMetadata`: the ranks then compare only a
    digest of it, and a rank's only shard is aliased if it is contiguous. A `sharding_spec` must
    describe the same shards, and becomes the result's.
    """
    group, what = group_of(process_group), "init_from_local_shards"
    given = len(global_size) == 1 and isinstance(global_size[0], ShardedTensorMetadata)
    if given:
        metadata, kind = global_size[0], torch.get_default_device().type
    else:
        with group.agreeing(what) as facts:
            pieces.check_shards(local_shards, group)
            facts["size"] = size = read_size(global_size)
        local_shards, metadata, kind = pieces.gather_metadata(local_shards, size, group)
    with group.agreeing(what) as facts:
        pieces.check_shards(local_shards, group)
        pieces.check_against(metadata, local_shards, group)
        properties = metadata.tensor_properties
        spec = EnumerableShardingSpec(metadata.shards_metadata)
        layout = listed = Layout.of(spec, metadata.size, group)
        if sharding_spec is not None:
            layout = Layout.of(sharding_spec, metadata.size, group, properties)
            if metadata.size.numel() and layout.boxes != listed.boxes:
                raise ValueError(f"{sharding_spec} gives {layout}, but the shards make {listed}")
        device = local_shards[0].tensor.device if local_shards else torch.device(kind)
        device = layout.local_device(device)
        held = [shard for shard in local_shards if shard.tensor.numel()]
        if given and len(held) == 1:
            local = held[0].tensor.detach().to(device).contiguous()
        else:
            local = torch.empty(layout.local_shape, dtype=properties.dtype, device=device)
            for shard in held:
                layout.shard_in(local, shard.metadata).copy_(shard.tensor.detach())
        facts.update(pieces.layout_facts(local, layout), requires_grad=properties.requires_grad)
        if has_idle_rank := given and not all(
            layout.shape_on(r).numel() for r in range(group.size)
        ):
            del facts["the type of device"]
    if has_idle_rank:  # the metadata need not tell it the device
        shapes, kinds = zip(*group.exchange([list(local.shape), local.device.type]), strict=True)
        local = pieces.on_common_device(what, local, shapes, kinds)
    return from_layout(local, layout).requires_grad_(properties.requires_grad)  # type: ignore[return-value]

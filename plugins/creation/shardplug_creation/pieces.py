"""Checks the pieces from which the ranks make a sharded tensor, and finds where each belongs."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import (
    EnumerableShardingSpec,
    Group,
    Layout,
    PartialTensor,
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    Split,
    TensorProperties,
    special_kind,
)
from shardplug.errors import MismatchError


def joined_layout(
    shapes: Sequence[list[int]],
    dtypes: Sequence[str],
    dims: Sequence[Any],
    filled: list[int],
    group: Group,
) -> Layout:
    """The layout of the `filled` ranks' pieces laid end to end. Raises unless they fit together."""
    first = filled[0] if filled else 0
    shape, dim = shapes[first], dims[first]
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(f"from_local cannot join along dim {dim!r} of the shape {shape}")
    dim %= len(shape)

    def fits(rank: int) -> bool:
        other = shapes[rank]
        alike = len(other) == len(shape) and other == [*shape[:dim], other[dim], *shape[dim + 1 :]]
        return alike and dtypes[rank] == dtypes[first] and dims[rank] in (dim, dim - len(shape))

    if not all(map(fits, filled)):
        found = "; ".join(
            f"rank {rank} has {dtype} of shape {shapes[rank]} and dim {dims[rank]}"
            for rank, dtype in enumerate(dtypes)
        )
        raise MismatchError(f"from_local: pieces may differ only in size along dim {dim}: {found}")
    split = Split([(shapes[rank][dim], rank) for rank in filled], group)
    return Layout([*shape[:dim], split.length, *shape[dim + 1 :]], dim, split)


def as_local_tensor(piece: Tensor, layout: Layout) -> Tensor:
    """`piece` on this rank's device. Any empty tensor will do on a rank that holds nothing."""
    if not piece.numel() and not layout.local_shape.numel():
        piece = piece.reshape(layout.local_shape)
    if piece.shape != layout.local_shape:
        raise ValueError(
            f"the spec gives rank {layout.group.rank} a local tensor of shape "
            f"{list(layout.local_shape)}, but it passed one of shape {list(piece.shape)}"
        )
    return piece.to(layout.local_device(piece.device))


def on_common_device(
    what: str, piece: Tensor, shapes: Sequence[list[int]], kinds: Sequence[str]
) -> Tensor:
    """This rank's piece on the type of device of the ranks' pieces. Only an empty one may move."""
    held = {kind for shape, kind in zip(shapes, kinds, strict=True) if 0 not in shape}
    if len(held) > 1:
        found = "; ".join(f"rank {rank} has {kind}" for rank, kind in enumerate(kinds))
        raise MismatchError(f"{what}: the ranks disagree on the type of device: {found}")
    # The CPU counts last, since that is where a piece such as torch.tensor([]) is by default.
    kind = held.pop() if held else next((kind for kind in kinds if kind != "cpu"), "cpu")
    if piece.is_meta and kind != "meta":
        return torch.empty_like(piece, device=kind, requires_grad=piece.requires_grad).clone()
    return piece if piece.device.type == kind else piece.to(kind)


def check_shards(shards: Sequence[Shard], group: Group) -> None:
    """Raise unless these are shards of plain tensors, placed on this rank."""
    if not isinstance(shards, Collection):
        raise TypeError(f"expected a list of shardplug.Shard, not a {type(shards).__name__}")
    for shard in shards:
        if not isinstance(shard, Shard):
            raise TypeError(f"expected a list of shardplug.Shard, but found {shard!r}")
        if refused := not_plain(shard.tensor):
            raise ValueError(f"{shard.metadata} needs a plain tensor, not {refused}")
        if shard.metadata.placement.rank() != group.ranks[group.rank]:
            raise ValueError(f"rank {group.ranks[group.rank]} cannot supply {shard.metadata}")


def check_against(metadata: ShardedTensorMetadata, shards: Sequence[Shard], group: Group) -> None:
    """Raise unless `shards` are those that the metadata gives this rank, but for empty ones."""
    me, properties = group.ranks[group.rank], metadata.tensor_properties
    listed = [each for each in metadata.shards_metadata if each.placement.rank() == me]
    expected, found = (
        sorted((each.shard_offsets, each.shard_sizes) for each in some if 0 not in each.shard_sizes)
        for some in (listed, [shard.metadata for shard in shards])
    )
    if found != expected:
        raise ValueError(
            f"the metadata gives rank {me} shards with the offsets and sizes {expected}, "
            f"but it passed {found}"
        )
    for shard, name in itertools.product(shards, ("dtype", "layout", "requires_grad")):
        if getattr(shard.tensor, name) != getattr(properties, name):
            raise ValueError(
                f"the metadata has {name}={getattr(properties, name)}, but the tensor of "
                f"{shard.metadata} has {getattr(shard.tensor, name)}"
            )


def gather_metadata(
    shards: Sequence[Shard], size: list[Any], group: Group
) -> tuple[Sequence[Shard], ShardedTensorMetadata, str]:
    """This rank's shards with their final offsets, all ranks' metadata, and the type of device."""
    mine = [
        (vars(s.metadata), [s.tensor.dtype, s.tensor.requires_grad, s.tensor.device.type])
        for s in shards
    ]
    reports = [report for each in group.exchange(mine) for report in each]
    if not reports:
        raise ValueError("init_from_local_shards needs at least one shard, but no rank has any")
    listed = [ShardMetadata(**fields) for fields, _ in reports]
    dtype, requires_grad, kind = expected = reports[0][1]
    for each, (_, found) in zip(listed, reports, strict=True):
        if found != expected:
            raise MismatchError(
                f"shards must agree in dtype, requires_grad and device type, but {each} "
                f"has {found} and {listed[0]} has {expected}"
            )
    if None in size:
        listed = _end_to_end(listed)
        own = (each for each in listed if each.placement.rank() == group.ranks[group.rank])
        shards = [Shard(shard.tensor, each) for shard, each in zip(shards, own, strict=True)]
    shape = EnumerableShardingSpec(listed).shape
    if None not in size:
        shape = size or shape
    elif size != [None] and not _matches(size, shape):
        raise ValueError(
            f"a size with None joins the shards along dim 0, which gives {shape}, not {size}. "
            "Leave the size out to place them by their offsets"
        )
    properties = TensorProperties(dtype_named(dtype), requires_grad=requires_grad)
    return shards, ShardedTensorMetadata(listed, torch.Size(shape), properties), kind


def _matches(size: Sequence[int | None], shape: Sequence[int]) -> bool:
    return len(size) == len(shape) and all(n in (None, shape[dim]) for dim, n in enumerate(size))


def _end_to_end(shards: Sequence[ShardMetadata]) -> list[ShardMetadata]:
    """The shards with new offsets, so that each follows the one before along dim 0."""
    placed, start = [], 0
    for shard in shards:
        if not (sizes := shard.shard_sizes):
            raise ValueError(f"a size with None joins the shards along dim 0, which {shard} lacks")
        placed.append(ShardMetadata([start, *[0] * (len(sizes) - 1)], sizes, shard.placement))
        start += sizes[0]
    return placed


def not_plain(x: object) -> str | None:
    """A phrase for what `x` is, if it cannot be a rank's part of a sharded tensor."""
    if isinstance(x, Tensor) and not isinstance(x, ShardedTensor | PartialTensor):
        return special_kind(x)
    return f"a {type(x).__name__}"


def layout_facts(local: Tensor, layout: Layout) -> dict[str, Any]:
    """What ranks must agree on, if each worked out the layout alone."""
    return {
        "size": list(layout.shape),
        "dtype": local.dtype,
        "the type of device": local.device.type,
        "the shards": f"{type(layout.spec).__name__} of dim {layout.dim} with {list(layout.boxes)}",
    }


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))

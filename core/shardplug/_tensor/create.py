"""The functions that make sharded tensors. Every rank of the group makes the same call."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardMetadata
from shardplug._layout.specs import EnumerableShardingSpec, ShardingSpec
from shardplug._layout.split import Split
from shardplug._layout.tiling import bounding_shape
from shardplug._runtime import group_of, plugin_facts
from shardplug._tensor import moves
from shardplug._tensor.placing import agreed_layout, special_kind
from shardplug._tensor.random import random_like
from shardplug._tensor.sharded import (
    ShardedTensor,
    from_layout,
    mixed_groups,
    owning_group,
    tag,
    to_local,
)
from shardplug.errors import MismatchError


def shard_tensor(
    tensor: Tensor, sharding_spec: ShardingSpec, src_rank: int | None = 0, process_group: Any = None
) -> ShardedTensor:
    """Return a sharded copy of `src_rank`'s tensor, as a new leaf with the same `requires_grad`.

    The other ranks pass a tensor of the same shape and dtype, which may be on the meta device.
    With `src_rank=None`, each rank cuts its own copy and no data is sent.
    """
    own_group = owning_group(tensor)
    group = own_group if own_group and process_group is None else group_of(process_group)
    if own_group and own_group is not group:
        raise mixed_groups("shard a tensor again", own_group, group)
    facts = {"src_rank": src_rank, **plugin_facts()}
    layout = agreed_layout("shard_tensor", tensor, sharding_spec, group, **facts)
    with torch.no_grad():
        if src_rank is None or own_group:
            local = to_local(tensor, layout).to(layout.local_device(tensor.device), copy=True)
        else:
            kinds = group.exchange(tensor.device.type)
            if (kind := kinds[src_rank]) == "meta" and set(kinds) != {"meta"}:
                raise MismatchError(
                    f"shard_tensor: src_rank {src_rank} has no values to send, as its tensor is on "
                    f"the meta device. The ranks' devices are {kinds}"
                )
            here = tensor.device if tensor.device.type == kind else torch.device(kind)
            source = Layout.owned(tensor.shape, src_rank, group)
            if group.rank == src_rank:
                held = tensor
            else:
                held = torch.empty(source.local_shape, dtype=tensor.dtype, device=here)
            local = moves.redistribute(held.to(layout.local_device(here)), source, layout)
        return tag(local.contiguous().requires_grad_(tensor.requires_grad), layout)


def from_local(tensor: Tensor, dim: int, process_group: Any = None) -> ShardedTensor:
    """Join the ranks' tensors along `dim`, in rank order, without moving them. Differentiable.

    The pieces may differ in size along `dim`. A contiguous piece is aliased, not copied.
    """
    group = group_of(process_group)
    plain = isinstance(tensor, Tensor) and not owning_group(tensor)
    refused = special_kind(tensor) if plain else f"a {type(tensor).__name__}"
    tracked = plain and tensor.requires_grad and torch.is_grad_enabled()
    reports = group.exchange(refused or [list(tensor.shape), tensor.dtype, dim, tracked])
    if group.spot_checks:
        group.spot_checks.has_local_data = True
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise TypeError(f"from_local needs a plain tensor, but rank {rank} passed {report}")
    shapes, dtypes, dims, tracking = zip(*reports, strict=True)
    # A piece with nothing in it, such as torch.tensor([]), takes its shape and dtype from the rest.
    filled = [rank for rank, shape in enumerate(shapes) if shape != [0]]
    shape, dtype, dim, _ = reports[filled[0] if filled else 0]
    if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
        raise ValueError(f"from_local cannot join along dim {dim!r} of the shape {shape}")
    dim %= len(shape)

    def fits(rank: int) -> bool:
        other = shapes[rank]
        alike = len(other) == len(shape) and other == [*shape[:dim], other[dim], *shape[dim + 1 :]]
        return alike and dtypes[rank] == dtype and dims[rank] in (dim, dim - len(shape))

    if not all(map(fits, filled)):
        found = "; ".join(
            f"rank {rank} has {dtypes[rank]} of shape {shapes[rank]} and dim {dims[rank]}"
            for rank in range(group.size)
        )
        raise MismatchError(f"from_local: pieces may differ only in size along dim {dim}: {found}")
    split = Split([(shapes[rank][dim], rank) for rank in filled], group)
    layout = Layout([*shape[:dim], split.length, *shape[dim + 1 :]], dim, split)
    if group.rank not in filled:
        tensor = tensor.to(_dtype(dtype)).view(layout.local_shape)
    if not tracked and any(tracking):
        # Otherwise this rank would miss the collectives of the backward pass.
        tensor = tensor.detach().requires_grad_().clone()
    return from_layout(tensor, layout)


def init_from_local_shards(
    local_shards: Sequence[Shard], *global_size: Any, process_group: Any = None
) -> ShardedTensor:
    """Copy the ranks' shards into a new leaf. By default its size is the least that holds them."""
    group = group_of(process_group)
    with group.agreeing("init_from_local_shards") as facts:
        facts["size"] = size = _size(global_size)
        for shard in local_shards:
            if not isinstance(shard, Shard):
                raise TypeError(f"expected a list of shardplug.Shard, but found {shard!r}")
            if shard.metadata.placement.rank() != group.ranks[group.rank]:
                raise ValueError(f"rank {group.ranks[group.rank]} cannot supply {shard.metadata}")
    mine = [
        (vars(s.metadata), [s.tensor.dtype, s.tensor.requires_grad, s.tensor.device.type])
        for s in local_shards
    ]
    reports = [report for each in group.exchange(mine) for report in each]
    spec = EnumerableShardingSpec([ShardMetadata(**fields) for fields, _ in reports])
    dtype, requires_grad, kind = expected = reports[0][1]
    for metadata, (_, found) in zip(spec.shards, reports, strict=True):
        if found != expected:
            raise MismatchError(
                f"shards must agree in dtype, requires_grad and device type, but {metadata} "
                f"has {found} and {spec.shards[0]} has {expected}"
            )
    device = local_shards[0].tensor.device if local_shards else torch.device(kind)
    layout = Layout.of(spec, size or bounding_shape(spec.shards), group)
    local = torch.empty(layout.local_shape, dtype=_dtype(dtype), device=layout.local_device(device))
    for shard in local_shards:
        layout.shard_in(local, shard.metadata).copy_(shard.tensor.detach())
    return tag(local.requires_grad_(requires_grad), layout)


class Factory(Protocol):
    """The signature of `empty`, `zeros`, `ones`, `rand` and `randn`."""

    def __call__(
        self,
        sharding_spec: ShardingSpec,
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
        process_group: Any = None,
    ) -> ShardedTensor: ...


def _factory(name: str, doc: str, fill: Callable[[Tensor], Tensor], draws: bool = False) -> Factory:
    def factory(
        sharding_spec: ShardingSpec,
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
        process_group: Any = None,
    ) -> ShardedTensor:
        group = group_of(process_group)
        with group.agreeing(name):
            if layout is not torch.strided:
                raise ValueError(f"only the torch.strided layout can be sharded, not {layout}")
            whole = torch.empty(
                _size(size), dtype=dtype, device="meta", memory_format=memory_format
            ).requires_grad_(requires_grad)
        shards = agreed_layout(name, whole, sharding_spec, group, **plugin_facts())
        shards = shards.with_strides(whole.stride()).fresh
        device = shards.local_device(torch.get_default_device())
        local = torch.empty_strided(
            shards.local_shape, shards.local_strides, dtype=dtype, device=device
        )
        if draws:
            group.broadcast_rng_state(0, device)
            local = random_like(tag(local, shards), fill).local_tensor().detach()
        else:
            fill(local)
        local = local.pin_memory() if pin_memory else local
        return tag(local.requires_grad_(requires_grad), shards)

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = doc
    return factory


_DRAWN = "It is drawn from the first rank's generator, whose state all ranks then have."
empty = _factory("empty", "A sharded tensor of uninitialised memory.", lambda local: local)
zeros = _factory("zeros", "A sharded tensor of zeros.", Tensor.zero_)
ones = _factory("ones", "A sharded tensor of ones.", lambda local: local.fill_(1))
rand = _factory("rand", f"A sharded tensor, uniform in [0, 1). {_DRAWN}", Tensor.uniform_, True)
randn = _factory("randn", f"A sharded tensor, standard normal. {_DRAWN}", Tensor.normal_, True)


def full(
    sharding_spec: ShardingSpec,
    size: Sequence[int],
    fill_value: complex,
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> ShardedTensor:
    """Return a sharded tensor filled with one value. It takes the options of `empty`."""
    with group_of(options.get("process_group")).agreeing("full") as facts:
        value = torch.full((), fill_value, dtype=dtype, device="cpu")
        facts["fill_value"] = repr(value.item())
    filled = _factory("full", "", lambda local: local.fill_(value))
    return filled(sharding_spec, size, dtype=value.dtype, **options)


def _size(size: tuple[Any, ...]) -> list[int]:
    """Read a size that was passed as one sequence, or as separate integers."""
    return list(torch.Size(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size))


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))

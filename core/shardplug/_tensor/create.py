"""The functions that make sharded tensors. Every rank of the group makes the same call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardplug._collectives.axes import mesh_of
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import Shard, ShardedTensorMetadata, TensorProperties
from shardplug._layout.specs import EnumerableShardingSpec, ShardingSpec
from shardplug._runtime import group_of, plugin_facts
from shardplug._tensor import moves, pieces
from shardplug._tensor.placing import agreed_layout
from shardplug._tensor.random import random_like
from shardplug._tensor.sharded import (
    ShardedTensor,
    from_layout,
    layout_of,
    owning_groups,
    tag,
    to_local,
)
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
    facts = {"src_rank": src_rank, **plugin_facts()}
    # With a source, the tensor goes to that rank's type of device.
    here = getattr(tensor, "device", None) if src_rank is None or group in axes else None
    cut = agreed_layout("shard_tensor", tensor, sharding_spec, group, here, **facts)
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
            whole = _size((size,))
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
            facts["size"] = size = _size(global_size)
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
    return tag(local.requires_grad_(properties.requires_grad), layout)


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
        default = torch.get_default_device()
        shards = agreed_layout(name, whole, sharding_spec, group, default, **plugin_facts())
        shards = shards.with_strides(whole.stride()).fresh
        device = shards.local_device(default)
        local = torch.empty_strided(
            shards.local_shape, shards.local_strides, dtype=dtype, device=device
        )
        if draws:
            group.broadcast_rng_state(0, device)
            random_like(tag(local.detach(), shards), fill, in_place=True)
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


def _size(size: tuple[Any, ...]) -> list[Any]:
    """Read a size that was passed as one sequence, or as separate integers. It keeps any None."""
    dims = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    try:
        return [None if n is None else operator.index(n) for n in dims]
    except TypeError:
        raise TypeError(
            f"a size must be integers, or one sequence of them, not {size!r}. "
            "Pass any arguments that follow it by name"
        ) from None

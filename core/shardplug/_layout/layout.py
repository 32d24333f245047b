"""The layout of a sharded tensor: its global shape, and which rank holds which part."""

import contextlib
import copy
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from shardplug._layout import caches
from shardplug._layout.boxes import Box, BoxTree
from shardplug._layout.metadata import ShardedTensorMetadata, ShardMetadata, TensorProperties
from shardplug._layout.ranks import Ranks
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._layout.split import Interned, Split
from shardplug._layout.tiling import check_tiling

_BOX_BYTES = 512  # the rough memory that a box takes, with all that is cached about it


class _Origin:
    """A user's spec, compared by identity, since it may be unhashable."""

    def __init__(self, spec: ShardingSpec) -> None:
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Origin) and other.spec is self.spec

    def __hash__(self) -> int:
        return id(self.spec)


class _Source(NamedTuple):
    """The spec that a layout came from, in a form that can be hashed."""

    identity: ShardingSpec | _Origin
    """A built-in spec itself, or the user's spec that cut this tensor or one that it came from."""
    shards: Sequence[ShardMetadata]
    """There are none if the spec does not give this layout."""


class Layout(Interned):
    """A tensor's global shape, and the boxes (rectangular parts) of it that each rank holds.

    Most layouts split one `dim`, and a rank's local tensor is its boxes concatenated along that
    dim. The others are called grids. Their `dim` and `split` are None, and a rank's local tensor is
    its one box, or its several boxes flattened and concatenated. A 0-dim tensor is a grid of one.

    `strides` are those that the dense tensor would have. Local strides cannot say whether a reshape
    is a view, because they say different things on ranks that hold one row or none.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    dim: int | None
    split: Split | None
    group: Any
    """The `Ranks` that it was made with. For the layout of a tensor, that is always a `Group`."""
    spec: ShardingSpec | None
    local_shape: torch.Size
    _cut: Split | tuple[Box, ...]
    _source: _Source | None
    _origin: _Origin | None

    def __new__(
        cls, shape: Sequence[int], dim: int, split: Split, strides: Sequence[int] | None = None
    ) -> "Layout":
        if shape[dim] != split.length:
            raise ValueError(f"{split} does not cover dim {dim} of the shape {list(shape)}")
        return cls._intern(shape, dim % len(shape), split, split.group, strides)

    @classmethod
    def _intern(
        cls,
        shape: Sequence[int],
        dim: int | None,
        cut: Split | tuple[Box, ...],
        group: Ranks,
        strides: Sequence[int] | None = None,
        source: _Source | None = None,
        spec: ShardingSpec | None = None,
    ) -> "Layout":
        strides = dense_strides(shape) if strides is None else tuple(strides)
        key = tuple(shape), dim, cut, group, strides, source
        if (self := cls._pool.get(key)) is None:
            caches.charge(1024 + (_BOX_BYTES * len(source.shards) if source else 0), group)
            self = object.__new__(cls)
            vars(self).update(shape=torch.Size(shape), strides=strides, dim=dim, group=group)
            vars(self).update(split=None if dim is None else cut, spec=spec)
            origin = source.identity if source and type(source.identity) is _Origin else None
            vars(self).update(_cut=cut, _source=source, _origin=origin)
            vars(self).update(local_shape=self.shape_on(group.rank))
            cls._pool[key] = self
        return self

    @classmethod
    def of(
        cls,
        spec: ShardingSpec,
        shape: Sequence[int],
        group: Ranks,
        properties: TensorProperties | None = None,
    ) -> "Layout":
        """The layout that `spec` gives a tensor of this shape. Raises if the spec does not fit."""
        if not isinstance(spec, ShardingSpec):
            raise TypeError(f"expected a shardplug.ShardingSpec, not {spec!r}")
        metadata = spec.build_metadata(torch.Size(shape), properties or TensorProperties())
        if not isinstance(metadata, ShardedTensorMetadata) or metadata.size != tuple(shape):
            raise ValueError(
                f"{type(spec).__name__}.build_metadata must return a ShardedTensorMetadata of size "
                f"{list(shape)}, not {metadata!r}"
            )
        shards = metadata.shards_metadata
        check_tiling(shards, shape)
        dim, cut = _simplest_cut(_boxes(shards, group), shape, getattr(spec, "dim", 0), group)
        builtin = type(spec) in (ChunkShardingSpec, EnumerableShardingSpec)
        source = _Source(spec if builtin else _Origin(spec), shards)
        return cls._intern(shape, dim, cut, group, None, source, spec)

    @classmethod
    def owned(cls, shape: Sequence[int], rank: int, group: Ranks) -> "Layout":
        """The layout in which one rank holds the whole tensor."""
        if shape:
            return cls(shape, 0, Split([(shape[0], rank)], group))
        return cls._intern((), None, (Box((), (), rank),), group)

    def __reduce__(self) -> Any:
        raise TypeError("a Layout belongs to a running process group, and cannot be pickled")

    def __repr__(self) -> str:
        where = f"dim={self.dim}, {self.split}" if self.split else f"{len(self.boxes)} boxes"
        return f"Layout({list(self.shape)}, {where})"

    def with_strides(self, strides: Sequence[int] | None) -> "Layout":
        """This layout with other global strides. None means contiguous."""
        return self._intern(
            self.shape, self.dim, self._cut, self.group, strides, self._source, self.spec
        )

    @caches.cached
    def _descended_from(self, operands: tuple["Layout", ...]) -> "Layout":
        """This layout of a result, with the origin of one of the op's operands.

        It gets that `spec` only if the spec gives exactly this layout, since an implementation that
        is selected by a spec may rely on it. The origin is kept anyway, for later results.
        """
        origins = [layout._origin for layout in operands if layout._origin]
        if self.spec is not None:
            return self
        source, spec = _Source(origins[0], ()), None
        for origin in origins[::-1]:
            with contextlib.suppress(Exception):  # the spec was not written for this shape
                made = self.of(_on_dim(origin.spec, self.dim), self.shape, self.group)
                if made.bare is self.bare:
                    source, spec = _Source(origin, made.shards), made.spec
        return self._intern(self.shape, self.dim, self._cut, self.group, self.strides, source, spec)

    # These two cache None where the answer is `self`, as a cycle would keep it from being freed.

    @property
    def bare(self) -> "Layout":
        """This layout without strides or spec. If two have the same `bare`, no data need move."""
        return self._bare or self

    @property
    def fresh(self) -> "Layout":
        """The layout that `empty_like` would give: dims in the same order, and no gaps."""
        return self._fresh or self

    @cached_property
    def _bare(self) -> "Layout | None":
        bare = self._intern(self.shape, self.dim, self._cut, self.group)
        return None if bare is self else bare

    @cached_property
    def _fresh(self) -> "Layout | None":
        if self.strides == dense_strides(self.shape):
            return None
        fresh = self.with_strides(torch.empty_like(self.meta()).stride() if self.split else None)
        return None if fresh is self else fresh

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the dense tensor would be contiguous."""
        return self.meta().is_contiguous()

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """The dims from the largest stride to the smallest, or None if that is the usual order."""
        if self.fresh.is_contiguous:
            return None
        return tuple(sorted(range(len(self.shape)), key=lambda dim: -self.fresh.strides[dim]))

    @cached_property
    def local_strides(self) -> tuple[int, ...]:
        """The strides of a new local tensor."""
        return dense_strides(self.local_shape, self.order)

    def meta(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor with the global shape and strides, and no data."""
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device="meta")

    @cached_property
    def boxes(self) -> tuple[Box, ...]:
        """Every rank's boxes, in order of their offsets."""
        if not isinstance(self._cut, Split):
            return self._cut
        caches.charge(_BOX_BYTES * len(self._cut.owners), self.group)
        origin = (0,) * len(self.shape)
        return tuple(
            Box(
                _replaced(origin, self.dim, start),
                _replaced(self.shape, self.dim, stop - start),
                owner,
            )
            for start, stop, owner in self._cut
        )

    @cached_property
    def boxes_by_rank(self) -> tuple[tuple[Box, ...], ...]:
        """The boxes of each rank, in the order in which it stores them."""
        held: list[list[Box]] = [[] for _ in range(self.group.size)]
        for box in self.boxes:
            held[box.rank].append(box)
        return tuple(map(tuple, held))

    def shape_on(self, rank: int) -> torch.Size:
        """The shape of a rank's local tensor."""
        if self.split:
            return torch.Size(_replaced(self.shape, self.dim, self.split.sizes[rank]))
        held = self.boxes_by_rank[rank]
        if len(held) == 1:
            return torch.Size(held[0].sizes)
        return torch.Size([sum(math.prod(box.sizes) for box in held)])

    def local_device(self, default: torch.device) -> torch.device:
        """Return the device that the spec names for this rank, or `default` if it names none.

        A `default` of the meta device always wins, since such a tensor has no data to move.
        """
        me = self.group.ranks[self.group.rank]
        named = {s.placement.rank(): d for s in self.shards if (d := s.placement.device())}
        if not named or default.type == "meta":
            return default
        kind = next(iter(named.values())).type
        device = named.get(me, default if default.type == kind else torch.device(kind))
        if kind not in ("cpu", "meta"):
            count = torch.get_device_module(kind).device_count()
            if (device.index or 0) >= count:
                raise ValueError(f"rank {me} is placed on {device}, but sees {count} such devices")
        return device

    def pieces(self, local: torch.Tensor, rank: int | None = None) -> dict[Box, torch.Tensor]:
        """A view of each box in the local tensor of `rank`, by default this one."""
        held = self.boxes_by_rank[self.group.rank if rank is None else rank]
        if len(held) == 1:
            return {held[0]: local}
        return {box: self._view(local, box) for box in held}

    def shard_in(self, local: torch.Tensor, shard: ShardMetadata) -> torch.Tensor:
        """A view of one of this rank's shards in its local tensor."""
        box = Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes), self.group.rank)
        if 0 in box.sizes:
            return local.new_empty(box.sizes)
        for block in self._near(box):
            if block.overlap(box) == box and block.rank == box.rank:
                return box.of(self._view(local, block), block.offsets)
        raise ValueError(f"{shard} is not one of this rank's shards of {self}")

    def _near(self, box: Box) -> Iterable[Box]:
        """The boxes that may overlap a box, found without going through all of them."""
        if self.split is None or self.dim is None:
            return self._tree.overlapping(box)
        start = box.offsets[self.dim]
        runs = self.split.touching(start, start + box.sizes[self.dim])
        return self.boxes[runs.start : runs.stop]

    @cached_property
    def _tree(self) -> BoxTree:
        return BoxTree(self.boxes)

    def _view(self, local: torch.Tensor, block: Box) -> torch.Tensor:
        """A view of a box in the local tensor of the rank that holds it."""
        if len(self.boxes_by_rank[block.rank]) == 1:
            return local
        view = local.narrow(self.dim or 0, *self._local_runs[block])
        return view.view(block.sizes) if self.dim is None else view

    @cached_property
    def _local_runs(self) -> dict[Box, tuple[int, int]]:
        """Each box's start and length in the local tensor of the rank that holds it."""
        runs, ends = {}, [0] * self.group.size
        for box in self.boxes:
            length = math.prod(box.sizes) if self.dim is None else box.sizes[self.dim]
            runs[box] = ends[box.rank], length
            ends[box.rank] += length
        return runs

    @cached_property
    def shards(self) -> Sequence[ShardMetadata]:
        """The shards as the spec gave them, or else one for each box."""
        if self._source and self.spec is not None:
            return self._source.shards
        ranks = self.group.ranks
        boxes = self.boxes or [Box((0,) * len(self.shape), tuple(self.shape), 0)]
        return [ShardMetadata(box.offsets, box.sizes, ranks[box.rank]) for box in boxes]

    @cached_property
    def sharding_spec(self) -> ShardingSpec:
        """The spec that made this layout, or else the simplest one that would."""
        if self.spec is not None:
            return self.spec
        if self.dim is not None:
            for placements in (self.group.ranks, [shard.placement for shard in self.shards]):
                chunks = ChunkShardingSpec(self.dim, placements)
                if Layout.of(chunks, self.shape, self.group).bare is self.bare:
                    return chunks
        return EnumerableShardingSpec(self.shards)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps. `order` lists its dims, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def _replaced(values: Sequence[int], dim: int | None, value: int) -> tuple[int, ...]:
    return tuple(value if index == dim else old for index, old in enumerate(values))


def _on_dim(spec: ShardingSpec, dim: int | None) -> ShardingSpec:
    """A spec that names the dim which it cuts, made to name another."""
    if dim is None or getattr(spec, "dim", dim) == dim:
        return spec
    moved = copy.copy(spec)
    object.__setattr__(moved, "dim", dim)  # it may be a frozen dataclass
    return moved


def _boxes(shards: Sequence[ShardMetadata], group: Ranks) -> list[Box]:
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


def _simplest_cut(
    boxes: list[Box], shape: Sequence[int], hint: object, group: Ranks
) -> tuple[int | None, Split | tuple[Box, ...]]:
    """A dim and its Split if the boxes cut only one dim, and otherwise None and the boxes.

    If they cut no dim at all, `hint` chooses it. That is the dim which the spec names.
    """
    filled = [box for box in boxes if 0 not in box.sizes]
    for candidates in (boxes, filled):
        cut = {d for box in candidates for d, size in enumerate(shape) if box.sizes[d] != size}
        if shape and len(cut) <= 1:
            dim = cut.pop() if cut else hint % len(shape) if isinstance(hint, int) else 0
            split = Split([(box.sizes[dim], box.rank) for box in candidates], group)
            # A tensor with no elements passes `check_tiling` even if the runs do not add up.
            return dim, split if split.length == shape[dim] else Split.even(shape[dim], group)
    return None, tuple(filled)

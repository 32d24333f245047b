"""The layout of a sharded tensor: its global shape, and which rank holds which part."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from shardplug._layout import caches, overlay
from shardplug._layout.boxes import Box, BoxTree
from shardplug._layout.metadata import ShardedTensorMetadata, ShardMetadata, TensorProperties
from shardplug._layout.ranks import Ranks, in_order
from shardplug._layout.shards import boxes_of, on_dim, simplest_cut
from shardplug._layout.specs import ChunkShardingSpec, EnumerableShardingSpec, ShardingSpec
from shardplug._layout.split import Interned, Split
from shardplug._layout.tiling import check_tiling
from shardplug.errors import MeshError

_BOX_BYTES = 512  # the rough memory that a box takes, with all that is cached about it
_ROLES = ("compute", "storage")

Cut = tuple[int, Split]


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


class _OneAxisOnly:
    """Stands in for an attribute that a layout has only if it has one axis."""

    def __get__(self, layout: "Layout | None", owner: type) -> Any:
        if layout is None:
            return self
        raise MeshError(
            f"this needs a tensor that is split over one process group, but {layout} is split over "
            f"{len(layout.groups)}. Use Layout.cuts, or gather the others with unshard(x, group)"
        )


_ONE_AXIS_ONLY: Any = _OneAxisOnly()


class Layout(Interned):
    """A tensor's global shape, and the boxes (rectangular parts) of it that each rank holds.

    Most layouts split one `dim`, and a rank's local tensor is its boxes concatenated along that
    dim. The others are called grids. Their `dim` and `split` are None, and a rank's local tensor is
    its one box, or its several boxes flattened and concatenated. A 0-dim tensor is a grid of one.

    On a mesh a layout has several `cuts`, each by a group of its own, called an axis. Each cut
    gives out global positions, whatever the others do, and a rank holds what all of them give it.

    `strides` are those that the dense tensor would have. Local strides cannot say whether a reshape
    is a view, because they say different things on ranks that hold one row or none.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    cuts: tuple[Cut, ...]
    """The dim and the Split of each axis, in the order of `groups`. A grid has none."""
    groups: tuple[Any, ...]
    """The axes, as the `Ranks` that it was made with. For a tensor, they are always `Group`s."""
    dim: int | None = _ONE_AXIS_ONLY
    split: Split | None = _ONE_AXIS_ONLY
    group: Any = _ONE_AXIS_ONLY
    spec: ShardingSpec | None
    local_shape: torch.Size
    _cut: tuple[Any, ...]
    """The cuts, or the boxes of a grid."""
    _roles: tuple[tuple[Ranks, str], ...]
    _source: _Source | None
    _origin: _Origin | None

    def __new__(
        cls, shape: Sequence[int], dim: int, split: Split, strides: Sequence[int] | None = None
    ) -> "Layout":
        return cls._intern(shape, (_checked_cut(shape, dim, split),), (split.group,), strides)

    @classmethod
    def from_cuts(
        cls, shape: Sequence[int], cuts: Iterable[Cut], strides: Sequence[int] | None = None
    ) -> "Layout | None":
        """The layout with these cuts, each by another axis. With none, a tensor is plain."""
        cuts = list(cuts)
        by_axis = {split.group: _checked_cut(shape, dim, split) for dim, split in cuts}
        if len(by_axis) < len(cuts):
            raise ValueError(f"a group can cut a tensor only once, but the cuts are {cuts}")
        axes = in_order(by_axis)
        return cls._intern(shape, tuple(map(by_axis.get, axes)), axes, strides) if axes else None

    @classmethod
    def _intern(
        cls,
        shape: Sequence[int],
        cut: tuple[Any, ...],
        groups: tuple[Ranks, ...],
        strides: Sequence[int] | None = None,
        source: _Source | None = None,
        spec: ShardingSpec | None = None,
        roles: tuple[tuple[Ranks, str], ...] = (),
    ) -> "Layout":
        strides = dense_strides(shape) if strides is None else tuple(strides)
        key = tuple(shape), cut, groups, strides, source, roles
        if (self := cls._pool.get(key)) is None:
            caches.charge(1024 + (_BOX_BYTES * len(source.shards) if source else 0), groups[0])
            self = object.__new__(cls)
            cuts = cut if cut and type(cut[0]) is not Box else ()
            origin = source.identity if source and type(source.identity) is _Origin else None
            vars(self).update(shape=torch.Size(shape), strides=strides, cuts=cuts, groups=groups)
            vars(self).update(spec=spec, _cut=cut, _roles=roles, _source=source, _origin=origin)
            if len(groups) == 1:
                dim, split = cuts[0] if cuts else (None, None)
                vars(self).update(dim=dim, split=split, group=groups[0])
                local_shape = self.shape_on(groups[0].rank)
            else:
                spans = map(self.spans, range(len(shape)))
                local_shape = torch.Size(sum(b - a for a, b in each) for each in spans)
            vars(self).update(local_shape=local_shape)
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
        cut = simplest_cut(boxes_of(shards, group), shape, getattr(spec, "dim", 0), group)
        builtin = type(spec) in (ChunkShardingSpec, EnumerableShardingSpec)
        source = _Source(spec if builtin else _Origin(spec), shards)
        return cls._intern(shape, cut, (group,), None, source, spec)

    @classmethod
    def owned(cls, shape: Sequence[int], rank: int, group: Ranks) -> "Layout":
        """The layout in which one rank holds the whole tensor."""
        if shape:
            return cls(shape, 0, Split([(shape[0], rank)], group))
        return cls._intern((), (Box((), (), rank),), (group,))

    def __reduce__(self) -> Any:
        raise TypeError("a Layout belongs to a running process group, and cannot be pickled")

    def __repr__(self) -> str:
        where = "; ".join(f"dim={dim}, {split}" for dim, split in self.cuts)
        return f"Layout({list(self.shape)}, {where or f'{len(self.boxes)} boxes'})"

    def with_strides(self, strides: Sequence[int] | None) -> "Layout":
        """This layout with other global strides. None means contiguous."""
        rest = self._source, self.spec, self._roles
        return self._intern(self.shape, self._cut, self.groups, strides, *rest)

    @property
    def roles(self) -> dict[Any, str]:
        """What the cuts are for, by axis, where that has been said: see `set_role`."""
        return dict(self._roles)

    def with_roles(self, roles: Mapping[Any, str | None]) -> "Layout":
        """This layout with these roles, and no others. It ignores the axes that it lacks."""
        kept = tuple((axis, role) for axis in self.groups if (role := roles.get(axis)) is not None)
        if any(role not in _ROLES for _, role in kept):
            raise ValueError(f"a role is one of {_ROLES} or None, not {list(roles.values())}")
        rest = self._source, self.spec, kept
        return self._intern(self.shape, self._cut, self.groups, self.strides, *rest)

    def along(self, group: Ranks) -> "Layout | None":
        """This layout with only one axis's cut, or None if it is replicated over that axis."""
        return self.without(*(axis for axis in self.groups if axis is not group))

    def without(self, *groups: Ranks) -> "Layout | None":
        """This layout once it is gathered over some axes, or None if the tensor is then plain."""
        if not any(axis in groups for axis in self.groups):
            return self
        kept = (cut for cut in self.cuts if cut[1].group not in groups)
        rest = self.from_cuts(self.shape, kept, self.strides)
        return rest and rest.with_roles(self.roles)

    def joined(self, other: "Layout | None") -> "Layout":
        """This layout with the cuts of another, which replace its own on the axes of both."""
        if other is None:
            return self
        if (rest := self.without(*other.groups)) is None:
            return other.with_strides(self.strides)
        if not (rest.cuts and other.cuts):
            raise MeshError(f"a grid of boxes can have no second axis: {self} and {other}")
        both = self.from_cuts(self.shape, rest.cuts + other.cuts, self.strides)
        assert both is not None
        return both.with_roles(rest.roles | other.roles)

    @caches.cached
    def line(self, group: Ranks) -> "Layout":
        """The layout, with one axis, of what this rank's `group` holds together.

        It has the same local tensor, so a move over one axis is the move of this smaller tensor.
        """
        if (own := self.along(group)) is None:
            raise ValueError(f"{self} is not split over {group}")
        if (rest := self.without(group)) is None:
            return self
        ((dim, split),), shape = own.cuts, rest.local_shape
        split = overlay.within(split, rest.spans(dim))
        return Layout(shape, dim, split, dense_strides(shape, self.order))

    def spans(self, dim: int) -> overlay.Spans:
        """This rank's runs of global positions on any dim, as (start, stop)."""
        return overlay.held(self._splits_of(dim), self.shape[dim])

    def positions(self, dim: int, device: torch.device | str) -> torch.Tensor:
        """The global position of each of this rank's slices along a dim."""
        return torch.cat([torch.arange(*x, device=device) for x in self.spans(dim) or [(0, 0)]])

    def even_split(self, dim: int, group: Ranks) -> Split:
        """A Split by `group` that divides evenly each part which the other axes make of a dim."""
        return self._nested(dim, group, lambda size: Split.even(size, group))

    def cut_by(self, spec: ShardingSpec, group: Ranks) -> "Layout":
        """This layout with the cut that `spec` gives over `group`, and its own on the other axes.

        A ChunkShardingSpec divides each part that those make of its dim.
        """
        new, rest = self.of(spec, self.shape, group), self.without(group)
        if rest and rest.cuts and isinstance(spec, ChunkShardingSpec):
            chunks = ChunkShardingSpec(0, spec.placements)
            split = self._nested(spec.dim, group, lambda n: self.of(chunks, [n], group).cuts[0][1])
            new = Layout(self.shape, spec.dim, split)
        return new.joined(rest)

    def _nested(self, dim: int, group: Ranks, divide: Callable[[int], Split]) -> Split:
        rest = self.without(group)
        outer = rest._splits_of(dim) if rest else []
        return overlay.nested(outer, divide) if outer else divide(self.shape[dim])

    def _splits_of(self, dim: int) -> list[Split]:
        if not self.cuts:
            raise ValueError(f"{self} is a grid, whose boxes do not divide each dim by itself")
        return [split for own, split in self.cuts if own == dim % len(self.shape)]

    @caches.cached
    def _descended_from(self, operands: tuple["Layout", ...]) -> "Layout":
        """This layout of a result, with the origin of one of the op's operands.

        It gets that `spec` only if the spec gives exactly this layout, since an implementation that
        is selected by a spec may rely on it. The origin is kept anyway, for later results.
        """
        origins = [layout._origin for layout in operands if layout._origin]
        if self.spec is not None or len(self.groups) > 1:
            return self
        source, spec = _Source(origins[0], ()), None
        for origin in origins[::-1]:
            with contextlib.suppress(Exception):  # the spec was not written for this shape
                made = self.of(on_dim(origin.spec, self.dim), self.shape, self.group)
                if made.bare is self.bare:
                    source, spec = _Source(origin, made.shards), made.spec
        return self._intern(self.shape, self._cut, self.groups, self.strides, source, spec)

    # These two cache None where the answer is `self`, as a cycle would keep it from being freed.

    @property
    def bare(self) -> "Layout":
        """This layout without strides, spec or roles. Between two of one `bare`, nothing moves."""
        return self._bare or self

    @property
    def fresh(self) -> "Layout":
        """The layout that `empty_like` would give: dims in the same order, and no gaps."""
        return self._fresh or self

    @cached_property
    def _bare(self) -> "Layout | None":
        bare = self._intern(self.shape, self._cut, self.groups)
        return None if bare is self else bare

    @cached_property
    def _fresh(self) -> "Layout | None":
        if self.strides == dense_strides(self.shape):
            return None
        fresh = self.with_strides(torch.empty_like(self.meta()).stride() if self.cuts else None)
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
        if self.split is None:
            return self._cut
        caches.charge(_BOX_BYTES * len(self.split.owners), self.group)
        origin = (0,) * len(self.shape)
        return tuple(
            Box(
                _replaced(origin, self.dim, start),
                _replaced(self.shape, self.dim, stop - start),
                owner,
            )
            for start, stop, owner in self.split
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
        if self.spec is None:
            return default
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
        if rank is None and len(self.groups) > 1:
            return {box: part.of(local) for box, part in self._places.items()}
        held = self.boxes_by_rank[self.group.rank if rank is None else rank]
        if len(held) == 1:
            return {held[0]: local}
        return {box: self._view(local, box) for box in held}

    @cached_property
    def _places(self) -> dict[Box, Box]:
        """For several axes: each of this rank's boxes, and its place in the local tensor."""
        by_dim = []
        for spans in map(self.spans, range(len(self.shape))):
            sizes = [stop - start for start, stop in spans]
            places = itertools.accumulate(sizes, initial=0)
            by_dim.append(zip((start for start, _ in spans), places, sizes, strict=False))
        blocks = (tuple(zip(*runs, strict=True)) for runs in itertools.product(*by_dim))
        places_of = {Box(offsets, sizes): Box(at, sizes) for offsets, at, sizes in blocks}
        caches.charge(_BOX_BYTES * len(places_of))
        return places_of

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


def _checked_cut(shape: Sequence[int], dim: int, split: Split) -> Cut:
    if shape[dim] != split.length:
        raise ValueError(f"{split} does not cover dim {dim} of the shape {list(shape)}")
    return dim % len(shape), split

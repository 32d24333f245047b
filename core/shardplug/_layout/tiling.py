"""Checks that shards cover a shape exactly once. Those that do take time linear in their number."""

import itertools
from collections import Counter
from collections.abc import Sequence

from shardplug._layout.boxes import Box, BoxTree
from shardplug._layout.metadata import ShardMetadata


def check_tiling(shards: Sequence[ShardMetadata], shape: Sequence[int] | None) -> None:
    """Refuse shards that overlap or, if the shape is known, leave it or leave a gap in it."""
    if not shards:
        raise ValueError("a sharding needs at least one shard")
    ndim = len(shards[0].shard_sizes if shape is None else shape)
    for index, shard in enumerate(shards):
        if len(shard.shard_sizes) != ndim:
            raise ValueError(f"shard {index}, {shard}, must have {ndim} dims")
        if shape is not None and 0 not in shard.shard_sizes and not _within(shard, shape):
            raise ValueError(f"shard {index}, {shard}, reaches outside the shape {list(shape)}")
    point = _first_flaw(shards, bounding_shape(shards) if shape is None else shape)
    if point is None:
        return
    # The first flaw may be a gap with an overlap behind it, so overlaps need a search of their own.
    if pair := _overlapping_pair(shards):
        one, other = (f"shard {index}, {shards[index]}," for index in sorted(pair))
        start = map(max, *(shards[index].shard_offsets for index in pair))
        raise ValueError(f"{one} and {other} overlap at {list(start)}")
    if shape is not None:
        index = min(range(len(shards)), key=lambda index: _distance(shards[index], point))
        raise ValueError(
            f"the shards leave a gap at {list(point)} of the shape {list(shape)}, "
            f"next to shard {index}, {shards[index]}"
        )


def bounding_shape(shards: Sequence[ShardMetadata]) -> list[int]:
    """The smallest shape that holds all the shards."""
    return [max(ends) for ends in zip(*map(_ends, shards), strict=True)]


def _ends(shard: ShardMetadata) -> list[int]:
    return [at + size for at, size in zip(shard.shard_offsets, shard.shard_sizes, strict=True)]


def _within(shard: ShardMetadata, shape: Sequence[int]) -> bool:
    return all(end <= size for end, size in zip(_ends(shard), shape, strict=True))


def _distance(shard: ShardMetadata, point: Sequence[int]) -> int:
    """How many steps `point` lies outside the shard. It is 0 for a point inside."""
    edges = zip(shard.shard_offsets, _ends(shard), point, strict=True)
    return sum(max(start - at, at - end + 1, 0) for start, end, at in edges)


def _overlapping_pair(shards: Sequence[ShardMetadata]) -> tuple[int, int] | None:
    """The indices of two shards that share an element, if there are any."""
    boxes: dict[tuple[int, ...], Box] = {}  # by offsets, each with its index in place of a rank
    for index, shard in enumerate(shards):
        box = Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes), index)
        # The tree cannot tell apart boxes that start at the same element.
        if box.numel() and boxes.setdefault(box.offsets, box) is not box:
            return boxes[box.offsets].rank, index
    tree = BoxTree(list(boxes.values()))
    pairs = ((box.rank, other.rank) for box in boxes.values() for other in tree.overlapping(box))
    return next(((one, other) for one, other in pairs if one != other), None)


def _first_flaw(shards: Sequence[ShardMetadata], shape: Sequence[int]) -> tuple[int, ...] | None:
    """The index of the first element that is not covered exactly once, if there is one.

    This uses a difference array: a box adds +1 or -1 at each corner, such that the cumulative sums
    along all dims are 1 inside it and 0 outside. The shards tile the shape if and only if their
    corners cancel the shape's own, and the first corner that is left over is the first flaw.
    """
    if 0 in shape:
        return None
    corners = Counter({(0,) * len(shape): -1})
    for shard in shards:
        if 0 in shard.shard_sizes:
            continue
        edges = [
            [(start, 1)] if end == size else [(start, 1), (end, -1)]
            for start, end, size in zip(shard.shard_offsets, _ends(shard), shape, strict=True)
        ]
        for corner in itertools.product(*edges):
            odd = sum(sign < 0 for _, sign in corner) % 2
            corners[tuple(at for at, _ in corner)] += -1 if odd else 1
    return min((corner for corner, count in corners.items() if count), default=None)

"""Which pieces change owner between two layouts of one shape."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from shardplug._layout.layout import Box, Layout


class Piece(NamedTuple):
    """Part of one of this rank's blocks. `part.rank` is the rank at the other end."""

    part: Box
    block: Box


@functools.lru_cache(maxsize=1024)
def pieces(own: Layout, other: Layout) -> tuple[Piece, ...]:
    """This rank's blocks in `own`, cut by those of `other`, in an order that both ends share."""
    held = own.boxes_by_rank[own.group.rank]
    found = (Piece(part, block) for block in held for part in _overlaps(block, other))
    return tuple(sorted(found, key=lambda piece: (piece.part.rank, piece.part.offsets)))


@functools.lru_cache(maxsize=1024)
def moved(source: Layout, target: Layout) -> int:
    """How many elements change owner, over all ranks."""
    total = source.shape.numel()
    if not total or source.bare is target.bare:
        return 0
    if source.split and target.split and source.dim != target.dim:
        kept = sum(a * b for a, b in zip(source.split.sizes, target.split.sizes, strict=True))
        return total - total // (source.split.length * target.split.length) * kept
    if source.split and target.split:
        parts = (p for box in source.boxes for p in _overlaps(box, target) if p.rank == box.rank)
    else:
        pairs = ((a, b) for a in source.boxes for b in target.boxes_by_rank[a.rank])
        parts = (part for a, b in pairs if (part := a.overlap(b)))
    return total - sum(math.prod(part.sizes) for part in parts)


def _overlaps(block: Box, layout: Layout) -> Iterator[Box]:
    boxes = layout.boxes
    if layout.split and layout.dim is not None:
        start = block.offsets[layout.dim]
        near = layout.split.touching(start, start + block.sizes[layout.dim])
        boxes = boxes[near.start : near.stop]
    return (part for box in boxes if (part := block.overlap(box)))

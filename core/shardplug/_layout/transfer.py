"""Works out which parts of a tensor change owner when it moves from one layout to another."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from shardplug._layout.boxes import Box
from shardplug._layout.layout import Layout

_T = TypeVar("_T")
_FEW = 8  # up to this many boxes, comparing with each is quicker than a search


class Piece(NamedTuple):
    """A `part` of `block`, a box of this rank. `part.rank` holds that part in the other layout."""

    part: Box
    block: Box


def _cached_while_alive(function: Callable[[Layout, Layout], _T]) -> Callable[[Layout, Layout], _T]:
    """Cache results for as long as both layouts live, without keeping them or their group alive."""
    results = WeakKeyDictionary[Layout, WeakKeyDictionary[Layout, _T]]()

    @functools.wraps(function)
    def cached(first: Layout, second: Layout) -> _T:
        first, second = first.bare, second.bare
        if (known := results.get(first)) is None:
            known = results[first] = WeakKeyDictionary()
        if (result := known.get(second)) is None:
            result = known[second] = function(first, second)
        return result

    return cached


@_cached_while_alive
def pieces(own: Layout, other: Layout) -> tuple[Piece, ...]:
    """This rank's boxes in `own`, cut by those of `other`. Senders and receivers get one order."""
    held = own.boxes_by_rank[own.group.rank]
    found = (Piece(part, block) for block in held for part in _overlaps(block, other))
    return tuple(sorted(found, key=lambda piece: (piece.part.rank, piece.part.offsets)))


@_cached_while_alive
def moved(source: Layout, target: Layout) -> int:
    """How many elements change owner, over all ranks."""
    total = source.shape.numel()
    if not total or source.bare is target.bare:
        return 0
    if source.split and target.split and source.dim != target.dim:
        kept = sum(a * b for a, b in zip(source.split.sizes, target.split.sizes, strict=True))
        return total - total // (source.split.length * target.split.length) * kept
    parts = (part for box in source.boxes for part in _kept(box, target))
    return total - sum(math.prod(part.sizes) for part in parts)


def _overlaps(block: Box, layout: Layout) -> Iterator[Box]:
    return (part for box in layout._near(block) if (part := block.overlap(box)))


def _kept(block: Box, layout: Layout) -> Iterator[Box]:
    """The parts of a box that have the same owner in `layout`."""
    # A search would also find the boxes of other ranks, which may be thousands.
    if len(held := layout.boxes_by_rank[block.rank]) <= _FEW:
        return (part for box in held if (part := block.overlap(box)))
    return (part for part in _overlaps(block, layout) if part.rank == block.rank)

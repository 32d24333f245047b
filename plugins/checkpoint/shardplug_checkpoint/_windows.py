"""Plans the reading of a stored tensor, in time nearly linear in its pieces and the boxes wanted.

To compare every piece with every box would take the product of their numbers. So would a copy for
each overlap, where rows were saved and columns are wanted. Instead, the tensor is cut in two again
and again, with the pieces and boxes on each side, until a side can be read in one go.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardplug import Box, BoxTree
from shardplug_checkpoint import _boxes
from shardplug_checkpoint._manifest import Piece, Stored

_MOST_CROSSED = 4  # a cut that goes through more wanted boxes is avoided if one window will do


class Window(NamedTuple):
    """A box of a stored tensor, and the pieces that it lies in."""

    box: Box
    pieces: list[Piece]
    wanted: dict[Box, Box]
    """The parts of the window that are needed, each with the wanted box that it belongs to."""


def windows(stored: Stored, wanted: Iterable[Box], limit: int, block: int) -> Iterator[Window]:
    """Windows of at most `limit` elements that cover the boxes. Files are read by the `block`."""
    by_box = {piece.box: piece for piece in stored.pieces}
    tree = BoxTree(list(by_box))
    pending = [{box: box for box in wanted if box.numel()}]
    while pending:
        if not (parts := pending.pop()):
            continue
        box = _boxes.around(parts)
        pieces = [by_box[found] for found in sorted(tree.overlapping(box))]
        window = Window(box, pieces, parts)
        cut = _cut_between(window, limit) if pieces[1:] else _cut_within(window, limit, block)
        if cut is None:
            yield window
        else:
            pending += reversed(_sides(parts, *cut))


def _cut_between(window: Window, limit: int) -> tuple[int, int] | None:
    """A dim and an index that part the pieces evenly, or None if they are better read together."""
    starts = [
        sorted({max(at, piece.box.offsets[dim]) for piece in window.pieces})
        for dim, at in enumerate(window.box.offsets)
    ]
    dim = starts.index(max(starts, key=len))
    at = starts[dim][len(starts[dim]) // 2]
    crossed = [part for part in window.wanted if 0 < at - part.offsets[dim] < part.sizes[dim]]
    return None if len(crossed) > _MOST_CROSSED and window.box.numel() <= limit else (dim, at)


def _cut_within(window: Window, limit: int, block: int) -> tuple[int, int] | None:
    """Where to halve a window that lies in one piece, or None if it is better read at once.

    Parts that are read together share blocks, but the gaps between them are read as well.
    """
    box, piece = window.box, window.pieces[0].box
    if (span := len(_boxes.span(box, piece))) <= limit:
        apart = sum(len(_boxes.span(part, piece)) + block for part in window.wanted) - block
        if span <= apart:
            return None
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    return dim, box.offsets[dim] + box.sizes[dim] // 2


def _sides(parts: dict[Box, Box], dim: int, at: int) -> tuple[dict[Box, Box], dict[Box, Box]]:
    """The parts before a cut and those after it. One that lies across it is cut too."""
    before, after = {}, {}
    for part, box in parts.items():
        start = part.offsets[dim]
        stop = start + part.sizes[dim]
        if stop <= at:
            before[part] = box
        elif start >= at:
            after[part] = box
        else:
            before[_boxes.narrow(part, dim, start, at)] = box
            after[_boxes.narrow(part, dim, at, stop)] = box
    return before, after

"""Blocks of a tensor, and a search for those that overlap one."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

_LEAF = 4  # so few boxes are compared one by one


class Box(NamedTuple):
    """A block of a tensor and the rank, within the group, that holds it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """The box that covers a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    def numel(self) -> int:
        """The number of elements in the box."""
        return math.prod(self.sizes)

    def of(self, tensor: torch.Tensor, origin: Sequence[int] | None = None) -> torch.Tensor:
        """A view of this block in the whole tensor, or in a part of it that starts at `origin`."""
        for dim, (at, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, at - origin[dim] if origin else at, size)
        return tensor

    def overlap(self, other: "Box") -> "Box | None":
        """The part that this box shares with another, if any. It has the other's rank."""
        starts = tuple(map(max, self.offsets, other.offsets))
        edges = zip(self.offsets, self.sizes, other.offsets, other.sizes, starts, strict=True)
        sizes = tuple(min(i + m, j + n) - start for i, m, j, n, start in edges)
        return Box(starts, sizes, other.rank) if all(size > 0 for size in sizes) else None


class BoxTree:
    """Disjoint boxes, halved again and again so that a search can skip most of them.

    A half is built when a search first enters it. A rank that looks for one box among thousands
    then does not pay for the whole tree.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._dim = 0
        self._halves: list[tuple[int, int, BoxTree]] = []

    def overlapping(self, box: Box) -> Iterator[Box]:
        """Find the boxes that overlap `box`, in no particular order."""
        pending = [self]
        while pending:
            tree = pending.pop()
            if len(tree._boxes) <= _LEAF:
                yield from filter(box.overlap, tree._boxes)
                continue
            halves = tree._halves or tree._halve()
            start, size = box.offsets[tree._dim], box.sizes[tree._dim]
            pending += [half for low, high, half in halves if low < start + size and start < high]

    def _halve(self) -> list[tuple[int, int, "BoxTree"]]:
        """Halve the boxes along the dim with most cuts. Returns (start, stop, tree) for each."""
        columns = zip(*[box.offsets for box in self._boxes], strict=True)
        starts = [sorted(set(column)) for column in columns]
        dim = self._dim = starts.index(max(starts, key=len))
        if len(starts[dim]) == 1:
            raise ValueError(
                f"the boxes must be disjoint, but several start at {self._boxes[0].offsets}"
            )
        middle = starts[dim][len(starts[dim]) // 2]
        below = [box for box in self._boxes if box.offsets[dim] < middle]
        above = [box for box in self._boxes if box.offsets[dim] >= middle]
        self._halves = [
            (low, max([box.offsets[dim] + box.sizes[dim] for box in half]), BoxTree(half))
            for low, half in ((starts[dim][0], below), (middle, above))
        ]
        return self._halves

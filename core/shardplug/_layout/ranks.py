"""The part of a process group that a layout needs."""

import itertools
import operator
from collections.abc import Iterable
from typing import TypeVar

_R = TypeVar("_R", bound="Ranks")
_made = itertools.count()


class Ranks:
    """A list of global ranks, seen from one of them. They need not be running.

    It lets a planner or a test work out layouts in a single process. `Group` is the subclass whose
    ranks run and can communicate. Layouts are equal only if they share one `Ranks` object.
    """

    def __init__(self, ranks: Iterable[int], rank: int = 0) -> None:
        self.ranks = tuple(map(operator.index, ranks))
        """The global ranks, as placements name them."""
        self.size = len(self.ranks)
        self.rank = operator.index(rank)
        """The position in `ranks` of the one whose local tensors a layout describes."""
        self._age = next(_made)
        if len(set(self.ranks)) != self.size or min(self.ranks, default=-1) < 0:
            raise ValueError(f"expected one or more different ranks from 0 up: {list(self.ranks)}")
        if not 0 <= self.rank < self.size:
            raise ValueError(f"rank must be a position among the {self.size} ranks, not {rank}")

    def __repr__(self) -> str:
        return f"Ranks({list(self.ranks)}, rank={self.rank})"


def in_order(axes: Iterable[_R]) -> tuple[_R, ...]:
    """The axes of a mesh, each once, in the order in which all ranks visit them: oldest first."""
    return tuple(sorted(set(axes), key=operator.attrgetter("_age")))

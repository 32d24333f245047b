"""The ranks that make one call together: a group, or all those on several axes of a mesh."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from shardplug import Group, Layout, groups_of, pending_groups
from shardplug_debug._axes import crosses


class Team:
    """Has the collectives of a `Group` that comparing needs, and takes them axis by axis."""

    def __init__(self, axes: Sequence[Group]) -> None:
        self.axes = tuple(axes)
        self.ranks: Sequence[int] = axes[0].ranks
        """The global ranks. Those off the first axis are known only after an exchange."""

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Team | None":
        """The ranks that share these tensors, or None if their groups make no mesh."""
        try:
            axes = list(groups_of(tensors))
        except ValueError:
            return None
        for axis in itertools.chain(*map(pending_groups, tensors)):
            if axis not in axes and all(crosses(axis, other) for other in axes):
                axes.append(axis)
        return cls(axes)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of `ranks`."""
        first = self.axes[0]
        reports = [(first.ranks[first.rank], value)]
        for axis in self.axes:
            reports = list(itertools.chain(*axis.exchange(reports)))
        if len(self.axes) > 1:
            reports.sort(key=lambda report: report[0])
        self.ranks = [rank for rank, _ in reports]
        return [value for _, value in reports]

    def first_copy(self, x: Tensor) -> Tensor:
        """The tensor of the rank that is first on every axis."""
        for axis in self.axes:
            x = axis.broadcast(x, 0)
        return x

    def has_replicas(self, layout: Layout | None) -> bool:
        """Whether a tensor is sharded, and yet several of these ranks should hold the same part."""
        return bool(layout and {*self.axes} - {*layout.groups})

    def give_up(self, reason: str) -> NoReturn:
        """Raise on every rank. All must call it."""
        self.axes[0].give_up(reason)


def leads(groups: Iterable[Group]) -> bool:
    """Whether this rank is the first of some group, and of the mesh that others make with it."""
    groups = list(groups)
    return any(
        not any(other.rank for other in groups if other is group or crosses(group, other))
        for group in groups
    )

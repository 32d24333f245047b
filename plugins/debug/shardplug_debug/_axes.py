"""Names the axes of a mesh and the ranks on it, from what one rank knows."""

import itertools
from collections.abc import Sequence

import torch.distributed as dist

from shardplug import Group, Ranks, groups_in_use

#: A rank's position along each axis.
Coordinates = tuple[int, ...]


def over(ranks: Sequence[int]) -> str:
    """Words such as " over (0,2)" for the axis of these global ranks. The whole job needs none."""
    if dist.is_initialized() and len(ranks) == dist.get_world_size():
        return ""
    shown = ranks if len(ranks) <= 4 else [*ranks[:2], "...", ranks[-1]]
    return f" over ({','.join(map(str, shown))})"


def crosses(one: Ranks, other: Ranks) -> bool:
    """Whether two groups share only this rank, as two axes of a mesh do."""
    return len({*one.ranks} & {*other.ranks}) == 1


def global_ranks(axes: Sequence[Ranks]) -> dict[Coordinates, int] | None:
    """The rank at each position of a mesh, or None if the axes make no regular one.

    A rank knows only the lines through itself. On a regular mesh, the others are parallel to those.
    """
    me = axes[0].ranks[axes[0].rank]
    found = {
        position: me + sum(axis.ranks[at] - me for axis, at in zip(axes, position, strict=True))
        for position in positions(axes)
    }
    ranks = set(found.values())
    running = isinstance(axes[0], Group) and dist.is_initialized()
    fits = min(ranks) >= 0 and not (running and max(ranks) >= dist.get_world_size())
    return found if fits and len(ranks) == len(found) else None


def positions(axes: Sequence[Ranks]) -> list[Coordinates]:
    return list(itertools.product(*(range(axis.size) for axis in axes)))


def other_axes(axes: Sequence[Ranks]) -> list[Ranks]:
    """The groups in use that make a larger mesh with these axes."""
    found: list[Ranks] = []
    for group in groups_in_use().values() if isinstance(axes[0], Group) else ():
        is_new = group.size > 1 and all(crosses(group, axis) for axis in (*axes, *found))
        if is_new and global_ranks([*axes, *found, group]):
            found.append(group)
    return found

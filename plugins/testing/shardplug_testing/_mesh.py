"""The axes of a test's mesh, and cuts on them that can be chosen before any rank runs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardplug import Group, Layout, Ranks, ShardingSpec, Split, collectives

#: The size of each axis. The first axis holds neighbouring ranks, as in `collectives.grid`.
Mesh = tuple[int, ...]


def checked_mesh(mesh: Sequence[int] | None, group: Ranks) -> Mesh | None:
    """The sizes as a tuple. Raises unless they divide the group's ranks into several axes."""
    if mesh is None:
        return None
    sizes = tuple(mesh) if isinstance(mesh, Sequence) else ()
    if len(sizes) < 2 or any(type(size) is not int or size < 2 for size in sizes):
        raise ValueError(f"mesh must be two or more sizes above 1, such as (2, 2), not {mesh!r}")
    if math.prod(sizes) != group.size:
        raise ValueError(f"a mesh of {sizes} needs {math.prod(sizes)} ranks, not {group.size}")
    return sizes


def axes_of(mesh: Mesh, group: Group) -> list[Group]:
    """This rank's group on each axis. Only the first call for a mesh communicates."""
    ranks = torch.arange(group.size, device="cpu").view(mesh[::-1])
    lines = (ranks.movedim(-1 - at, -1).reshape(-1, size) for at, size in enumerate(mesh))
    return [collectives.subgroup(group, each.tolist()) for each in lines]


@dataclass(frozen=True)
class MeshSpec:
    """A spec or None for each axis, with placements that number the ranks along that axis."""

    mesh: Mesh
    specs: tuple[ShardingSpec | None, ...]

    def parts(self, shape: Sequence[int], axes: Sequence[Ranks] = ()) -> list[Layout | None]:
        """Each axis's cut as a layout of its own. By default the axes are ranks that do not run."""
        found: list[Layout | None] = []
        for spec, axis in zip(self.specs, axes or map(_line, self.mesh), strict=True):
            part = Layout.of(spec, shape, _line(axis.size)) if spec else None
            if part and part.split and part.dim is not None:
                found.append(Layout(shape, part.dim, Split(part.split.runs(), axis)))
            else:
                found.append(part and Layout.owned(shape, part.boxes[0].rank, axis))
        return found

    def layout(self, shape: Sequence[int], group: Group) -> Layout:
        """The layout on a mesh of the group's ranks."""
        first, *others = filter(None, self.parts(shape, axes_of(self.mesh, group)))
        return functools.reduce(Layout.joined, others, first)


@functools.cache
def _line(size: int) -> Ranks:
    """One object for each size, since layouts are equal only if they share it."""
    return Ranks(range(size))

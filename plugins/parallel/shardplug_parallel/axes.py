"""The axes of a mesh, as groups of ranks."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

import shardplug
from shardplug import Group, collectives


class Axes(NamedTuple):
    """This rank's group on each axis. On an axis that is not in use, that is this rank alone."""

    data: Group
    context: Group
    tensor: Group

    def __deepcopy__(self, memo: object) -> "Axes":
        return self  # a group cannot be copied

    @property
    def in_use(self) -> list[Group]:
        """The groups that have more than one rank."""
        return [group for group in self if group.size > 1]


def from_all(value: Any, groups: Iterable[Group]) -> list[Any]:
    """The value of each rank of the mesh that these groups make."""
    values = [value]
    for group in groups:
        values = [each for part in group.exchange(values) for each in part]
    return values


def from_sizes(data: int, context: int, tensor: int | None) -> Axes:
    """Divide the job's ranks. Those of a tensor group are adjacent, since they talk the most."""
    world = shardplug.group_of()
    with world.agreeing("parallelize") as facts:
        facts.update(data=data, context=context, tensor=tensor)
        for name, size in facts.items():
            if not (type(size) is int and size >= 1) and (name, size) != ("tensor", None):
                raise ValueError(f"{name} counts ranks, so it must be 1 or more, not {size!r}")
        sizes = data, context, tensor or world.size // (data * context)
        if math.prod(sizes) != world.size:
            given = " x ".join(f"{name}={size}" for name, size in facts.items() if size)
            product = data * context * (tensor or 1)
            raise ValueError(
                f"{given} makes {product} rank{'s' * (product > 1)}, but the job has {world.size}. "
                f"The product must {'equal' if tensor else 'divide'} that: change a size, or the "
                "number of ranks"
            )
    groups, stride = [], world.size
    for size in sizes:
        stride //= size
        firsts = (rank for rank in range(world.size) if rank // stride % size == 0)
        lines = [range(first, first + size * stride, stride) for first in firsts]
        groups.append(collectives.subgroup(world, lines))
    return Axes(*groups)


def from_mesh(mesh: DeviceMesh) -> Axes:
    """The axes of a mesh. Only its own ranks take part, so it may be one stage of a pipeline."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not a {type(mesh).__name__}")
    names = mesh.mesh_dim_names
    if not names or not set(names) <= set(Axes._fields):
        raise ValueError(
            f"the mesh's dims must be named 'data', 'context' or 'tensor', not {names}. From a "
            "larger mesh, select those, as in mesh['data', 'tensor']"
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not one of the mesh's, which are {mesh.mesh.tolist()}")
    groups = {n: shardplug.group_of(mesh.get_group(n)) for n in Axes._fields if n in names}
    if len(groups) < len(Axes._fields):
        any_group = next(iter(groups.values()))
        alone = collectives.subgroup(any_group, [[rank] for rank in range(any_group.size)])
        groups = {**dict.fromkeys(Axes._fields, alone), **groups}
    return Axes(**groups)

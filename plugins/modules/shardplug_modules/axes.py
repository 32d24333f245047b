"""How a tensor that is already cut over other axes of a mesh relates to one more group."""

from collections.abc import Iterable

from torch import Tensor

from shardplug import Group, Layout, layout_of, to_local


def with_cut(before: Layout | None, cut: Layout) -> Layout:
    """The layout of a tensor that gets this cut, and keeps those of its other axes."""
    if before and before.without(cut.group):
        return before.cut_by(cut.sharding_spec, cut.group)
    return cut


def is_replicated(x: Tensor, group: Group) -> bool:
    """Whether `x` is sharded, and all ranks of the group hold the same part of it."""
    if (layout := layout_of(x)) is None or group in layout.groups:
        return False
    return all(len({*axis.ranks} & {*group.ranks}) == 1 for axis in layout.groups)


def replicas(tensors: Iterable[Tensor], group: Group) -> list[Tensor]:
    """The local tensors of those sharded tensors that are replicated over the group."""
    return [to_local(x.detach(), layout_of(x)) for x in tensors if is_replicated(x, group)]

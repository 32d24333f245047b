"""DTensor's placements as the cuts of a layout, and the reverse.

A placement cuts what the mesh dims before it have left of a tensor dim. A cut deals out global
positions, whatever the other cuts do.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardplug import Group, Layout, Split

SHARDS = (Shard, _StridedShard)
"""The kinds of placement that a layout can express."""

_Part = list[range]  # positions of one dim, in order


class Axis(NamedTuple):
    """A mesh dim: this rank's group, and the same global ranks in the order of the mesh."""

    group: Group
    ranks: Sequence[int]


def layout_for(
    shape: Sequence[int], placements: Mapping[int, Any], axes: Mapping[int, Axis]
) -> Any:
    """The layout that these placements give. They and the axes are by mesh dim, in order."""
    parts, cuts = [[[range(size)]] for size in shape], []
    for at, placement in placements.items():
        (group, ranks), dim = axes[at], placement.dim
        owners = list(map(group.ranks.index, ranks))
        dealt = [
            (owner, share)
            for part in parts[dim]
            for owner, share in zip(owners, _shares(part, placement, group.size), strict=True)
        ]
        runs = sorted((run.start, len(run), owner) for owner, share in dealt for run in share)
        cuts.append((dim, Split((run[1:] for run in runs), group)))
        parts[dim] = [share for _, share in dealt]
    return Layout.from_cuts(shape, cuts)


def nearest(layout: Layout, axes: Mapping[int, Axis]) -> tuple[dict[int, Any], Layout]:
    """Placements that give this layout, or else `Shard`s of its dims, and the layout they give."""
    cut = {split.group: dim for dim, split in layout.cuts}
    dims = {at: cut.get(axis.group, 0) for at, axis in axes.items()}  # a grid has no cuts
    options = []
    for placements in _nestings(dims, axes):
        options.append((placements, layout_for(layout.shape, placements, axes)))
        if options[-1][1].bare is layout.bare:
            return options[-1]
    return options[0]


def _nestings(dims: Mapping[int, int], axes: Mapping[int, Axis]) -> Iterator[dict[int, Any]]:
    """The placements for each order in which the mesh dims could cut, the mesh's own first."""
    for order in itertools.permutations(dims):
        placements = {}
        for at, dim in dims.items():
            outer = [each for each in order[: order.index(at)] if each > at and dims[each] == dim]
            factor = math.prod(axes[each].group.size for each in outer)
            placements[at] = _StridedShard(dim, split_factor=factor) if factor > 1 else Shard(dim)
        yield placements


def _shares(part: _Part, placement: Any, count: int) -> list[_Part]:
    """What a placement gives each of `count` ranks. A strided one deals out several blocks."""
    blocks = [
        _chunks(block, count) for block in _chunks(part, getattr(placement, "split_factor", 1))
    ]
    return [list(itertools.chain(*chunks)) for chunks in zip(*blocks, strict=True)]


def _chunks(part: _Part, count: int) -> list[_Part]:
    """Cut as `torch.chunk` does, with empty chunks at the end if it would give too few."""
    step, done = -(-sum(map(len, part)) // count), 0
    chunks: list[_Part] = [[] for _ in range(count)]
    for rest in part:
        while rest:
            index, filled = divmod(done, step)
            run, rest = rest[: step - filled], rest[step - filled :]
            chunks[index].append(run)
            done += len(run)
    return chunks

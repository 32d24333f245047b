"""Gathers the parameters that share labels into blocks."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from shardplug_planner.flow import Flow
from shardplug_planner.units import WHOLE, compact

#: Parameters that share units. By path: the dim to cut, and the label of each place in it.
Labelled = dict[str, tuple[int, Tensor]]


class Block(NamedTuple):
    """Parameters that are cut together, in units such as heads."""

    units: int
    members: dict[str, tuple[int, Tensor]]
    """By path: the dim to cut, and the unit of each place in it, or -1 if all units need it."""
    gathered: tuple[str, ...] = ()
    """The modules whose outputs are gathered, so that the cut spreads no further."""


def groups_in(flow: Flow) -> list[Labelled]:
    """The parameters that have labels, grouped so that no two groups share a unit."""
    cuts = {path: (use.cut, use.labels) for path, use in flow.uses.items()}
    for path, met_with in flow.followers.items():
        # A place that met several units, as one of a norm for each head does, is needed by all.
        found = ((cut, compact(flow.units.find(rows))) for cut, rows in met_with)
        meetings = [(cut, x[:, 0]) for cut, x in found if x.shape == (cut.size, 1) and x.any()]
        if meetings and path not in cuts and len({cut for cut, _ in meetings}) == 1:
            cuts[path] = meetings[0]
            # One bias for all layers, as T5's is, needs their heads on the same ranks.
            for _, labels in meetings[1:]:
                flow.units.join(meetings[0][1], labels)
    members: Labelled = {}
    # Members go by number. `holder` has each unit's latest one, and `leader` each one's group.
    leader: dict[int, int] = {}
    holder = torch.full((1 + sum(len(use.labels) for use in flow.uses.values()),), -1)
    for path, (cut, labels) in cuts.items():
        labels = flow.units.find(labels)
        if len(live := labels[labels != WHOLE]):
            index = len(members)
            members[path] = cut.dim, cut.spread(labels, flow.shapes[path])
            met = holder[live]
            rivals = {leader[other] for other in met[met >= 0].unique_consecutive().tolist()}
            holder[live] = leader[index] = index
            leader |= {key: index for key, old in leader.items() if old in rivals}
    groups: dict[int, Labelled] = defaultdict(dict)
    for index, (path, member) in enumerate(members.items()):
        groups[leader[index]][path] = member
    return list(groups.values())


def stream_sources(flow: Flow, group: Labelled) -> set[str]:
    """Find the weights that were taken for a block's start, but only feed the residual stream.

    The sign is that such a weight produces a unit which another weight has already consumed.
    """
    uses = {path: flow.uses[path] for path in group if path in flow.uses}
    ends = (use.time for use in uses.values() if not (use.gives or use.is_narrow))
    end = min(ends, default=math.inf)
    shared = any(path in flow.tables for path in group)
    if shared or not any(use.gives and use.time > end for use in uses.values()):
        return set()
    return {path for path, use in uses.items() if use.time < end}


def numbered(group: Labelled) -> Block:
    """The group with its units numbered from 0."""
    every = torch.cat([labels[labels != WHOLE] for _, labels in group.values()])
    low = int(every.min())
    present = torch.bincount(every - low) > 0
    number = torch.cat([torch.tensor([0]), present.cumsum(0)]) - 1
    members = {
        path: (dim, number[(labels - low + 1).clamp(min=0)].int())
        for path, (dim, labels) in group.items()
    }
    return Block(int(present.sum()), members)


def by_place(count: int, dims: dict[str, int]) -> Block:
    """A block in which each place along the given dims is a unit of its own."""
    return Block(count, {path: (dim, torch.arange(count)) for path, dim in dims.items()})


def vocabulary_block(path: str, flow: Flow, groups: list[Labelled]) -> Block:
    """An embedding or head that is cut by token, with the head's bias."""
    head = next((group for group in groups if path in group and group[path][0] == 0), {})
    biases = {key: dim for key, (dim, _) in head.items() if key not in flow.uses}
    return by_place(flow.shapes[path][0], {path: 0, **biases})


def hinted(units: int, members: dict[str, tuple[int, int]], shapes: dict[str, torch.Size]) -> Block:
    """A block from one of `TracingSharder.hints`."""

    def numbers(size: int, parts: int) -> Tensor:
        return torch.arange(size) // (size // parts // units) % units

    return Block(units, {p: (dim, numbers(shapes[p][dim], n)) for p, (dim, n) in members.items()})

"""Finds which of a model's weights can be split, and into which units, for any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

import shardplug
from shardplug.errors import PlanError
from shardplug_planner.flow import Flow
from shardplug_planner.hollow import hollow_copy
from shardplug_planner.origins import Cut
from shardplug_planner.repeats import Repeats
from shardplug_planner.trace import Inputs, trace
from shardplug_planner.units import WHOLE, compact

if TYPE_CHECKING:
    from shardplug_planner.sharder import TracingSharder

_MOST_TRACES = 4

#: Parameters that share units. By path: the dim to cut, and the label of each place in it.
_Group = dict[str, tuple[int, Tensor]]


class Block(NamedTuple):
    """Parameters that are cut together, in units such as heads."""

    units: int
    members: dict[str, tuple[int, Tensor]]
    """By path: the dim to cut, and the unit of each place in it, or -1 if all units need it."""


@dataclass
class Survey:
    parameters: dict[str, Tensor]
    """With any buffers that are in a block."""
    buffer_bytes: int
    blocks: list[Block]
    spare: list[tuple[Block, float]]
    """What is split only to save memory, such as lone weights, with the elements that it sends.

    A weight may be there twice: in a block, and alone.
    """
    notes: dict[str, str]
    """Why each parameter that is in no block stays whole."""


def survey(model: nn.Module, guide: "TracingSharder", given: Inputs | None) -> Survey:
    """Trace a model, and sort its parameters into blocks, spare weights and the rest."""
    parameters = dict[str, Tensor](model.named_parameters())
    shapes = {path: x.shape for path, x in parameters.items()}
    vocabularies, banned = set(guide.vocabularies(model)), set[str]()
    skips, traces = True, 0
    while True:
        flow, hollow = Flow(shapes, banned, vocabularies), hollow_copy(model)
        repeats = Repeats(flow)
        guide.prepare(hollow)
        if skips:
            repeats.watch(hollow)
        errors = trace(hollow, flow, repeats, given, guide.examples)
        groups = _groups(flow)
        if repeats.sources and ("" in errors or not _are_closed(repeats, groups)):
            skips = False  # the layers do more for each other than their results show
            continue
        # A weight that feeds the residual stream looks like a block's start. Ban it, and try again.
        streams, traces = [_stream_sources(flow, group) for group in groups], traces + 1
        if not any(streams) or traces == _MOST_TRACES:
            break
        banned = banned.union(*streams)
    if given and "" in errors:
        raise PlanError(
            f"tracing {type(model).__name__} on example_inputs raised {_text(errors[''])}. They "
            "must be the arguments of a call that runs on the CPU: a tensor, a tuple of arguments "
            "or a dict of keywords. One whose values the model reads cannot be on the meta device"
        ) from errors[""]

    # A block must end in a weight that takes its features.
    kept = [
        group
        for group, stream in zip(groups, streams, strict=True)
        if not stream and any(path in flow.uses and not flow.uses[path].gives for path in group)
    ]
    blocks = [block for group in kept if (block := _numbered(group)).units > 1]
    blocks = [part for block in blocks for part in _with_common_channels_whole(block, flow)]
    for layer, source in repeats.sources.items():
        blocks += [
            Block(units, {layer + path.removeprefix(source): x for path, x in members.items()})
            for units, members in blocks
            if next(iter(members)).startswith(source)
        ]
    order = {path: index for index, path in enumerate(parameters)}
    blocks.sort(key=lambda block: min(map(order.__getitem__, block.members)))
    # A table that is tied to a head is a vocabulary, whatever the model calls it.
    vocabularies |= {p for p in flow.tables if p in flow.uses and flow.uses[p].cut.dim == 0}
    unplaced = vocabularies - _paths_in(blocks)
    blocks += [_vocabulary_block(path, flow, groups) for path in shapes if path in unplaced]

    placed = _paths_in(blocks)
    rest = {path: repeats.source_of(path) for path in parameters if path not in placed}
    unseen = {path for path, source in rest.items() if source not in flow.seen}
    for units, members in guide.hints(model):
        if members.keys() <= rest.keys() and not unseen.isdisjoint(list(members)[-1:]):
            blocks.append(_hinted(units, members, shapes))
            rest = {path: source for path, source in rest.items() if path not in members}
    spare = [(block, math.inf) for block in _unused(model, unseen & rest.keys())]
    notes = {path: _reason(source, flow, errors) for path, source in rest.items()}
    for block in blocks:
        sources = {path: repeats.source_of(path) for path in block.members}
        # A kernel is small beside its images, so it is split only to save memory.
        if any(x in flow.kernels and x in flow.uses for x in sources.values()):
            spare.append((block, _sent(flow, sources.values())))
            notes |= dict.fromkeys(sources, "a kernel, whose split would send much to save little")
            rest |= sources
        statistics = dict(_statistics(model, block))
        block.members.update(statistics)
        parameters |= {path: model.get_buffer(path) for path in statistics}
    blocks = [block for block in blocks if notes.keys().isdisjoint(block.members)]
    # Alone, a weight's result is all-reduced. Its input's gradient is gathered, at half the cost.
    spare += [
        (_alone(path, flow.alone[x], shapes[path]), flow.made[x] + flow.read[x] / 2)
        for path, x in rest.items()
        if x in flow.alone
    ]
    # Sharding such a tensor would be refused, and then nothing that goes with it can be split.
    special = {path for path, x in parameters.items() if shardplug.special_kind(x)}
    for block in (*blocks, *(block for block, _ in spare)):
        if not special.isdisjoint(block.members):
            notes |= dict.fromkeys(block.members, "it goes with a tensor that cannot be sharded")
    return Survey(
        parameters,
        sum(x.numel() * x.itemsize for path, x in model.named_buffers() if path not in parameters),
        [block for block in blocks if special.isdisjoint(block.members)],
        [each for each in spare if special.isdisjoint(each[0].members)],
        {path: note for path, note in notes.items() if path not in special},
    )


def _are_closed(repeats: Repeats, groups: list[_Group]) -> bool:
    """Whether each layer that stood for others shares no unit with a parameter outside it."""
    sources = set(repeats.sources.values())
    return all(
        len({path.startswith(x) for path in group}) == 1 for x in sources for group in groups
    )


def _paths_in(blocks: list[Block]) -> set[str]:
    return {path for block in blocks for path in block.members}


def _vocabulary_block(path: str, flow: Flow, groups: list[_Group]) -> Block:
    """An embedding or head that is cut by token, with the head's bias."""
    head = next((group for group in groups if path in group and group[path][0] == 0), {})
    biases = {key: dim for key, (dim, _) in head.items() if key not in flow.uses}
    return _by_place(flow.shapes[path][0], {path: 0, **biases})


def _groups(flow: Flow) -> list[_Group]:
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
    members: _Group = {}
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
    groups: dict[int, _Group] = defaultdict(dict)
    for index, (path, member) in enumerate(members.items()):
        groups[leader[index]][path] = member
    return list(groups.values())


def _stream_sources(flow: Flow, group: _Group) -> set[str]:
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


def _numbered(group: _Group) -> Block:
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


def _by_place(count: int, dims: dict[str, int]) -> Block:
    """A block in which each place along the given dims is a unit of its own."""
    return Block(count, {path: (dim, torch.arange(count)) for path, dim in dims.items()})


def _with_common_channels_whole(block: Block, flow: Flow) -> Iterator[Block]:
    """Split a fused weight alone, if a kernel reads rows of it that all units need.

    That is Mamba-2 with one group. Shared out, those rows would be moved for each of their uses.
    """
    common = {path for path, (_, units) in block.members.items() if (units < 0).any()}
    givers = [path for path in block.members if path in common and path in flow.uses]
    if common & flow.kernels - flow.uses.keys() and all(path in flow.alone for path in givers):
        yield from (_alone(path, flow.alone[path], flow.shapes[path]) for path in givers)
        block = Block(block.units, {k: x for k, x in block.members.items() if k not in common})
    if block.members:
        yield block


def _sent(flow: Flow, members: Iterable[str]) -> int:
    """The elements that a block all-reduces: its results, and the gradient of its one input."""
    uses = {path: flow.uses[path] for path in members if path in flow.uses}
    given = max((flow.read[path] for path, use in uses.items() if use.gives), default=0)
    return given + sum(flow.made[path] for path, use in uses.items() if not use.gives)


def _statistics(model: nn.Module, block: Block) -> Iterator[tuple[str, tuple[int, Tensor]]]:
    """A batch norm's running statistics go with its weight, or each step would gather them."""
    for path, cut in block.members.items():
        prefix, _, name = path.rpartition(".")
        buffers = dict(model.get_submodule(prefix).named_buffers(recurse=False))
        for key in ("running_mean", "running_var") if name == "weight" else ():
            if key in buffers and buffers[key].shape == cut[1].shape:
                yield path.removesuffix(name) + key, cut


def _alone(path: str, cut: Cut, shape: torch.Size) -> Block:
    return Block(cut.size, {path: (cut.dim, cut.spread(torch.arange(cut.size), shape))})


def _hinted(
    units: int, members: dict[str, tuple[int, int]], shapes: dict[str, torch.Size]
) -> Block:
    def numbers(size: int, parts: int) -> Tensor:
        return torch.arange(size) // (size // parts // units) % units

    return Block(units, {p: (dim, numbers(shapes[p][dim], n)) for p, (dim, n) in members.items()})


def _unused(model: nn.Module, paths: set[str]) -> Iterator[Block]:
    """Layers that never ran, cut as they would be if they had run alone."""
    for prefix, layer in model.named_modules():
        if (path := f"{prefix}.weight".lstrip(".")) in paths:
            is_conv = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1
            if is_conv or isinstance(layer, nn.Linear):
                yield _by_place(model.get_parameter(path).shape[1], {path: 1})


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _reason(path: str, flow: Flow, errors: dict[str, Exception]) -> str:
    """Why a parameter stays whole."""
    if sum(size > 1 for size in flow.shapes[path]) < 2:
        return "a vector"
    if path not in flow.seen:
        failures = [_text(error) for key, error in errors.items() if path.startswith(key)]
        return "not understood: " + (f"tracing raised {failures[0]}" if failures else "never used")
    if path in flow.alone:
        return "in no block, so a split would cost a collective of its own"
    return "not understood: no rule says how the op that reads it can be split"

"""Finds which of a model's weights can be split, and into which units, for any number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

import shardplug
from shardplug.errors import PlanError
from shardplug_planner.blocks import (
    Block,
    Labelled,
    by_place,
    groups_in,
    hinted,
    numbered,
    stream_sources,
    vocabulary_block,
)
from shardplug_planner.costs import Costs, Priced
from shardplug_planner.flow import Flow
from shardplug_planner.hollow import hollow_copy
from shardplug_planner.repeats import Repeats
from shardplug_planner.trace import Inputs, trace

if TYPE_CHECKING:
    from shardplug_planner.sharder import TracingSharder

_MOST_TRACES = 4


@dataclass
class Survey:
    """What a trace has shown of the ways to split a model."""

    parameters: dict[str, Tensor]
    """With any buffers that are in a block."""
    buffer_bytes: int
    blocks: list[Block]
    """The cuts that are always made."""
    optional: list[list[list[Priced]]]
    """The cuts that are made only to save memory, in groups that share no weight.

    Of a group's lists, only one can be used: a block, or else its members alone.
    """
    notes: dict[str, str]
    """Why each parameter that is in no block stays whole."""


def survey(model: nn.Module, guide: "TracingSharder", given: Inputs | None) -> Survey:
    """Trace a model, and sort its parameters into blocks, optional cuts and the rest."""
    parameters = dict[str, Tensor](model.named_parameters())
    flow, repeats, groups, errors = _traced(model, guide, given)
    costs = Costs(model, flow, repeats.source_of)
    blocks = [part for each in _blocks(flow, repeats, groups) for part in _unshared(each, costs)]
    order = {path: index for index, path in enumerate(parameters)}
    blocks.sort(key=lambda block: min(map(order.__getitem__, block.members)))
    # A table that is tied to a head is a vocabulary, whatever the model calls it.
    tied = (path for path in flow.tables if path in flow.uses and flow.uses[path].cut.dim == 0)
    unplaced = {*flow.heads, *tied} - _paths_in(blocks)
    blocks += [vocabulary_block(path, flow, groups) for path in parameters if path in unplaced]

    rest = parameters.keys() - _paths_in(blocks)
    unseen = {path for path in rest if repeats.source_of(path) not in flow.seen}
    for units, members in guide.hints(model):
        if members.keys() <= rest and not unseen.isdisjoint(list(members)[-1:]):
            blocks.append(hinted(units, members, flow.shapes))
            rest -= members.keys()
    notes = {p: _reason(repeats.source_of(p), flow, errors) for p in parameters if p in rest}
    optional = [[[cut]] for path in notes if (cut := costs.alone(path))]
    for block in blocks:
        # A kernel is small beside its images, so it is split only to save memory.
        if any(x in flow.kernels and x in flow.uses for x in map(repeats.source_of, block.members)):
            alone = [cut for path in block.members if (cut := costs.alone(path))]
            optional.append([[cut] if (cut := costs.together(block)) else [], alone])
            why = "a kernel, whose split would send much to save little"
            notes |= dict.fromkeys(block.members, why)
        statistics = dict(_statistics(model, block))
        block.members.update(statistics)
        parameters |= {path: model.get_buffer(path) for path in statistics}
    blocks = [block for block in blocks if notes.keys().isdisjoint(block.members)]
    # What a layer that never ran would send is not known, so it counts for more than all the rest.
    most = 1 + sum(cut.sends for rivals in optional for cuts in rivals for cut in cuts)
    optional += [[[Priced(block, most)]] for block in _unused(model, unseen & rest)]

    # Sharding such a tensor would be refused, and then nothing that goes with it can be split.
    special = {path for path, x in parameters.items() if shardplug.special_kind(x)}
    for block in (*blocks, *(cut.block for rivals in optional for cuts in rivals for cut in cuts)):
        if not special.isdisjoint(block.members):
            notes |= dict.fromkeys(block.members, "it goes with a tensor that cannot be sharded")
    return Survey(
        parameters,
        sum(x.numel() * x.itemsize for path, x in model.named_buffers() if path not in parameters),
        [block for block in blocks if special.isdisjoint(block.members)],
        [
            [[cut for cut in cuts if special.isdisjoint(cut.block.members)] for cuts in rivals]
            for rivals in optional
        ],
        {path: note for path, note in notes.items() if path not in special},
    )


def _traced(
    model: nn.Module, guide: "TracingSharder", given: Inputs | None
) -> tuple[Flow, Repeats, list[Labelled], dict[str, Exception]]:
    """Trace the model until no guess proves wrong. Returns the errors too, by module."""
    shapes = {path: x.shape for path, x in model.named_parameters()}
    vocabularies, banned = set(guide.vocabularies(model)), set[str]()
    skips_repeats, traces = True, 0
    while True:
        flow, hollow = Flow(shapes, banned, vocabularies), hollow_copy(model)
        repeats = Repeats(flow)
        guide.prepare(hollow)
        if skips_repeats:
            repeats.watch(hollow)
        errors = trace(hollow, flow, repeats, given, guide.examples)
        groups = groups_in(flow)
        if repeats.sources and ("" in errors or not _are_closed(repeats, groups)):
            skips_repeats = False  # the layers pass on more than their results show
            continue
        # A weight that feeds the residual stream looks like a block's start. Ban it, and try again.
        streams, traces = [stream_sources(flow, group) for group in groups], traces + 1
        if not any(streams) or traces == _MOST_TRACES:
            break
        banned = banned.union(*streams)
    if given and "" in errors:
        raise PlanError(
            f"tracing {type(model).__name__} on example_inputs raised {_text(errors[''])}. They "
            "must be the arguments of a call that runs on the CPU: a tensor, a tuple of arguments "
            "or a dict of keywords. One whose values the model reads cannot be on the meta device"
        ) from errors[""]
    return flow, repeats, groups, errors


def _blocks(flow: Flow, repeats: Repeats, groups: list[Labelled]) -> list[Block]:
    """The groups that end in a weight which takes their features, and their repeats."""
    ends = {path for path, use in flow.uses.items() if not use.gives}
    kept = (x for x in groups if not ends.isdisjoint(x) and not stream_sources(flow, x))
    blocks = [block for block in map(numbered, kept) if block.units > 1]
    for layer, source in repeats.sources.items():
        blocks += [
            Block(units, {layer + path.removeprefix(source): x for path, x in members.items()})
            for units, members, _ in blocks
            if next(iter(members)).startswith(source)
        ]
    return blocks


def _unshared(block: Block, costs: Costs) -> list[Block]:
    """The block, or its matrices alone if a kernel reads rows of it that all units need.

    That is Mamba-2 with one group. Those rows are repeated for each head, so with the heads split,
    the gradient of every use of them would be gathered at many times their size.
    """
    flow, sources = costs.flow, {path: costs.source_of(path) for path in block.members}
    common = {sources[path] for path, (_, units) in block.members.items() if (units < 0).any()}
    if not common & flow.kernels - flow.uses.keys():
        return [block]
    return [
        cut.block for path, x in sources.items() if x in flow.uses and (cut := costs.alone(path))
    ]


def _are_closed(repeats: Repeats, groups: list[Labelled]) -> bool:
    """Whether each layer that stood for others shares no unit with a parameter outside it."""
    sources = set(repeats.sources.values())
    return all(
        len({path.startswith(x) for path in group}) == 1 for x in sources for group in groups
    )


def _paths_in(blocks: list[Block]) -> set[str]:
    return {path for block in blocks for path in block.members}


def _statistics(model: nn.Module, block: Block) -> Iterator[tuple[str, tuple[int, Tensor]]]:
    """A batch norm's running statistics go with its weight, or each step would gather them."""
    for path, cut in block.members.items():
        prefix, _, name = path.rpartition(".")
        buffers = dict(model.get_submodule(prefix).named_buffers(recurse=False))
        for key in ("running_mean", "running_var") if name == "weight" else ():
            if key in buffers and buffers[key].shape == cut[1].shape:
                yield path.removesuffix(name) + key, cut


def _unused(model: nn.Module, paths: set[str]) -> Iterator[Block]:
    """Layers that never ran, cut as they would be if they had run alone."""
    for prefix, layer in model.named_modules():
        if (path := f"{prefix}.weight".lstrip(".")) in paths:
            is_conv = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1
            if is_conv or isinstance(layer, nn.Linear):
                yield by_place(model.get_parameter(path).shape[1], {path: 1})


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

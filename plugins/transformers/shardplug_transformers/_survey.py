"""Finds which of a model's weights can be split, and into which units, for any number of ranks."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplug_transformers._flow import Flow
from shardplug_transformers._trace import trace
from shardplug_transformers._units import WHOLE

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
    buffer_bytes: int
    blocks: list[Block]
    spare: list[Block]
    """Weights that can be split alone, for a collective each. The largest is first."""
    notes: dict[str, str]
    """Why each parameter that is in no block stays whole."""


def survey(model: Any) -> Survey:
    """Trace a model, and sort its parameters into blocks, spare weights and the rest."""
    parameters = dict(model.named_parameters())
    shapes = {path: x.shape for path, x in parameters.items()}
    vocabularies, banned = _vocabularies(model), set[str]()
    # A weight that feeds the residual stream looks like a block's start. Ban it, and trace again.
    for _ in range(_MOST_TRACES):
        flow = Flow(shapes, banned, vocabularies)
        errors = trace(model, flow)
        groups = _groups(flow)
        streams = [_stream_sources(flow, group) for group in groups]
        if not any(streams):
            break
        banned = banned.union(*streams)

    # A block must end in a weight that takes its features.
    kept = [
        group
        for group, stream in zip(groups, streams, strict=True)
        if not stream and any(path in flow.uses and not flow.uses[path].gives for path in group)
    ]
    blocks = [block for group in kept if (block := _numbered(group)).units > 1]
    # A table that is tied to a head is a vocabulary, whatever the model calls it.
    vocabularies |= {path for path in flow.tables if path in flow.uses and flow.uses[path].dim == 0}
    unplaced = vocabularies - _paths_in(blocks)
    blocks += [_vocabulary_block(path, flow, groups) for path in shapes if path in unplaced]
    blocks += _hinted(model, flow, _paths_in(blocks))

    placed = _paths_in(blocks)
    rest = [path for path in parameters if path not in placed]
    spare = [
        _by_place(shapes[path][flow.alone[path]], {path: flow.alone[path]})
        for path in sorted(rest, key=lambda path: -parameters[path].nbytes)
        if path in flow.alone
    ]
    notes = {path: _reason(path, flow, errors) for path in rest}
    return Survey(parameters, sum(x.nbytes for x in model.buffers()), blocks, spare, notes)


def _paths_in(blocks: list[Block]) -> set[str]:
    return {path for block in blocks for path in block.members}


def _vocabularies(model: nn.Module) -> set[str]:
    """The weights that the model names as its token embeddings and output heads."""
    paths = {id(x): path for path, x in model.named_parameters() if x.ndim == 2}
    found = set()
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                layer = getattr(module, getter)()
                if isinstance(layer, nn.Embedding if "input" in getter else nn.Linear):
                    found.add(paths.get(id(layer.weight), ""))
    return found - {""}


def _vocabulary_block(path: str, flow: Flow, groups: list[_Group]) -> Block:
    """An embedding or head that is cut by token, with the head's bias."""
    head = next((group for group in groups if path in group and group[path][0] == 0), {})
    biases = {key: dim for key, (dim, _) in head.items() if key not in flow.uses}
    return _by_place(flow.shapes[path][0], {path: 0, **biases})


def _groups(flow: Flow) -> list[_Group]:
    """The parameters that have labels, grouped so that no two groups share a unit."""
    cuts = {path: (use.dim, use.labels) for path, use in flow.uses.items()}
    for path, meetings in flow.followers.items():
        meetings = [each for each in meetings if flow.units.find(each[1]).any()]
        if meetings and path not in cuts and len({dim for dim, _ in meetings}) == 1:
            cuts[path] = meetings[0]
            # One bias for all layers, as T5's is, needs their heads on the same ranks.
            for _, labels in meetings[1:]:
                flow.units.join(meetings[0][1], labels)
    members: _Group = {}
    # Members go by number. `holder` has each unit's latest one, and `leader` each one's group.
    leader: dict[int, int] = {}
    holder = torch.full((1 + sum(len(use.labels) for use in flow.uses.values()),), -1)
    for path, (dim, labels) in cuts.items():
        labels = flow.units.find(labels)
        if len(live := labels[labels != WHOLE]):
            index = len(members)
            members[path] = dim, labels
            met = holder[live]
            rivals = {leader[other] for other in met[met >= 0].unique_consecutive().tolist()}
            holder[live] = leader[index] = index
            leader |= {key: index for key, old in leader.items() if old in rivals}
    groups: dict[int, _Group] = defaultdict(dict)
    for index, (path, cut) in enumerate(members.items()):
        groups[leader[index]][path] = cut
    return list(groups.values())


def _stream_sources(flow: Flow, group: _Group) -> set[str]:
    """Find the weights that were taken for a block's start, but only feed the residual stream.

    The sign is that such a weight produces a unit which another weight has already consumed.
    """
    uses = {path: flow.uses[path] for path in group if path in flow.uses}
    end = min((use.time for use in uses.values() if not use.gives), default=math.inf)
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


def _hinted(model: nn.Module, flow: Flow, placed: set[str]) -> Iterator[Block]:
    """Blocks from the model's own `tp_plan`, where the trace did not get through."""
    styles: dict[str, dict[str, str]] = defaultdict(dict)
    plans = {
        re.escape(f"{prefix}.{key}".lstrip(".")).replace(r"\*", "[^.]+"): str(style)
        for prefix, module in model.named_modules()
        for key, style in (getattr(module, "_tp_plan", None) or {}).items()
    }
    for path, module in model.named_modules():
        own = f"{path}.weight"
        if isinstance(module, nn.Linear) and own in flow.shapes and own not in placed:
            style = next((s for key, s in plans.items() if re.fullmatch(key, path)), "")
            if style in ("colwise", "rowwise", "packed_colwise"):
                styles[path.rpartition(".")[0]][path] = style
    for parent, layers in styles.items():
        ends = [path for path, style in layers.items() if style == "rowwise"]
        if len(ends) != 1 or len(layers) < 2 or f"{ends[0]}.weight" in flow.seen:
            continue
        cuts = {f"{ends[0]}.weight": (1, 1)}
        for path in [path for path in layers if path not in ends]:
            parts = 1 + (layers[path] == "packed_colwise")
            names = (f"{path}.weight", f"{path}.bias")
            cuts |= {name: (0, parts) for name in names if name in flow.shapes}
        sizes = {path: flow.shapes[path][dim] // parts for path, (dim, parts) in cuts.items()}
        common = math.gcd(*sizes.values())
        head = getattr(model.get_submodule(parent), "head_dim", 1)
        units = common // head if type(head) is int and common % head == 0 else common
        members = {
            path: (dim, (torch.arange(sizes[path]) // (sizes[path] // units)).repeat(parts))
            for path, (dim, parts) in cuts.items()
        }
        yield Block(units, members)


def _reason(path: str, flow: Flow, errors: dict[str, str]) -> str:
    """Why a parameter stays whole."""
    if sum(size > 1 for size in flow.shapes[path]) < 2:
        return "a vector"
    if path not in flow.seen:
        failures = [text for key, text in errors.items() if path.startswith(key)]
        return "not understood: " + (f"tracing raised {failures[0]}" if failures else "never used")
    if path in flow.alone:
        return "in no block, so a split would cost a collective of its own"
    return "not understood: no matrix product or look-up reads it"

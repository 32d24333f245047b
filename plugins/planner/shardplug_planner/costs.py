"""Works out what a cut sends in a training step, and the cheapest way to cut a weight alone.

Costs count elements. An all-reduce costs its tensor's size, and a gather costs half as much.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from shardplug_planner.blocks import Block, by_place
from shardplug_planner.flow import Flow

# These return their weight's product, with the bias added.
_PRODUCTS = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}


class Priced(NamedTuple):
    block: Block
    sends: int


class Costs(NamedTuple):
    """The costs in one traced model."""

    model: nn.Module
    flow: Flow
    source_of: Callable[[str], str]
    """Gives the parameter that was traced in place of one in a repeated layer."""

    def together(self, block: Block) -> Priced | None:
        """A block sends its results and its inputs' gradients. None if it is gathered midway."""
        flow, sent, inputs, gathered = self.flow, 0, {}, []
        uses = {path: x for path in block.members if (x := self.source_of(path)) in flow.uses}
        crossings = flow.crossings_of(torch.cat([flow.uses[x].labels for x in uses.values()]))
        if any(x.in_place for x in crossings):
            return None
        sent += sum(x.elements for x in crossings) // 2  # each is cut, and its gradient gathered
        for path, x in uses.items():
            if flow.ends_in_a_gather(x):
                sent += flow.made[x] // 2
                gathered.append(path.rpartition(".")[0])
            elif not flow.uses[x].gives:
                sent += flow.made[x]
            elif x in flow.grouped:
                sent += flow.read[x] // 2
            else:  # one all-reduce serves all the weights that read the same tensor
                inputs[flow.input_of[x]] = flow.read[x]
        return Priced(block._replace(gathered=tuple(gathered)), sent + sum(inputs.values()))

    def alone(self, path: str) -> Priced | None:
        """The cheapest cut of a weight that is in no block. None if its op allows no cut."""
        flow, source = self.flow, self.source_of(path)
        if (cut := flow.alone.get(source)) is None:
            return None
        shape, read, made = flow.shapes[path], flow.read[source], flow.made[source]
        members = {path: (cut.dim, cut.spread(torch.arange(cut.size), shape))}
        prefix, _, name = path.rpartition(".")
        is_product = (
            name == "weight" and type(self.model.get_submodule(prefix)).forward in _PRODUCTS
        )
        bias = {path.removesuffix(name) + "bias"} & flow.shapes.keys()
        # By groups, both the result and the input's gradient are gathered.
        if is_product and source in flow.grouped:
            members |= dict.fromkeys(bias, members[path])
            return Priced(Block(cut.size, members, (prefix,)), (made + read) // 2)
        # By outputs, the result is gathered and the input's gradient is all-reduced.
        if is_product and made > read > 0:
            block = by_place(shape[0], dict.fromkeys([path, *bias], 0))
            return Priced(block._replace(gathered=(prefix,)), made // 2 + read)
        # By inputs, it is the other way round.
        return Priced(Block(cut.size, members), made + read // 2)

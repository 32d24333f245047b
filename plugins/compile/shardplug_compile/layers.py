"""Cuts a graph of the dense program where a layer repeats, so that the layer is compiled once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

# A cut costs a call and stops fusion, which a few ops would not be worth.
_FEWEST_OPS = 16
# Torch 2.14 traces these attributes as ATen ops, under which names nothing is implemented.
aten = torch.ops.aten
_ATTRIBUTES: Any = {aten.numpy_T: "T", aten.mT: "mT", aten.matrix_H: "H", aten.mH: "mH"}


@dataclass
class Section:
    """A run of a graph's nodes."""

    nodes: Sequence[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def code(self) -> Hashable:
        """What it does. That is equal for two layers of one kind."""
        names = {node: f"%{at}" for at, node in enumerate((*self.inputs, *self.nodes))}
        calls = [(node.args, node.kwargs) for node in self.nodes]
        text = repr(fx.map_arg([calls, self.outputs], names.__getitem__))
        return tuple(node.target for node in self.nodes), text

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(self.inputs)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            if name := _ATTRIBUTES.get(node.target):
                copies[node].target, copies[node].args = getattr, (*copies[node].args, name)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule({}, graph)

    def grad_mode(self) -> bool | None:
        """The grad mode that it leaves behind, if it sets one."""
        calls = (node for node in self.nodes[::-1] if node.target is torch._C._set_grad_enabled)
        return next((bool(node.args[0]) for node in calls), None)


def sections(graph: fx.Graph) -> Iterator[Section]:
    """Each repeated layer of the graph, and the runs before, between and after them."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    cuts = sorted({0, len(nodes)} | (_layer_edges(nodes) - _inside_regions(nodes)))
    for start, stop in pairwise(cuts):
        run, own = nodes[start:stop], set(nodes[start:stop])
        sources = dict.fromkeys(source for node in run for source in node.all_input_nodes)
        inputs = [source for source in sources if source not in own]
        yield Section(run, inputs, [node for node in run if not own.issuperset(node.users)])


def _layer_edges(nodes: Sequence[fx.Node]) -> set[int]:
    """Where the outermost calls of modules start and stop that run the same ops as another call."""
    calls = defaultdict(list)
    for at, node in enumerate(nodes):
        for call in node.meta.get("nn_module_stack", ()):
            calls[call].append(at)
    spans = {(each[0], each[-1] + 1) for each in calls.values() if len(each) >= _FEWEST_OPS}
    ops = {span: tuple(node.target for node in nodes[slice(*span)]) for span in spans}
    counts, edges, reached = Counter(ops.values()), set[int](), 0
    for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= reached and counts[ops[start, stop]] > 1:
            edges |= {start, reached := stop}
    return edges


def _inside_regions(nodes: Sequence[fx.Node]) -> set[int]:
    """The places that only a tensor may cross, and something else does, such as an autocast."""
    places, found, depth = {node: at for at, node in enumerate(nodes)}, set[int](), 0
    for at, node in enumerate(nodes):
        if not isinstance(node.meta.get("example_value"), Tensor):
            last = max((places.get(user, len(nodes)) for user in node.users), default=at)
            found.update(range(at + 1, last + 1))
        # Torch 2.11 writes an autocast as calls that have no value.
        depth += node.target is torch.autocast_increment_nesting
        depth -= node.target is torch.autocast_decrement_nesting
        if depth:
            found.add(at + 1)
    return found

"""Runs a graph of the dense program once on the shards, to record what this rank does.

The run leaves no mark: it works on aliases, and afterwards puts back what it wrote and drew. If
gradients are needed it goes backward too, so that whatever autograd would run is on record.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from shardplug import Layout, Observer, layout_of, rules
from shardplug_compile.borders import Alias, is_guarded, local_tensor, summed
from shardplug_compile.recorder import HostReads, Recorder, bytes_of, is_ordinary, memory_of


@dataclass
class Recording:
    """The local ops of one graph. Their inputs are the graph's own, and then the constants."""

    obstacles: list[str]
    """Why the graph must run eagerly. If there are any, the other fields mean nothing."""
    forward: fx.Graph = field(default_factory=fx.Graph)
    """It returns the new results, and then the values that `backward` needs."""
    backward: fx.Graph | None = None
    """From those values and the differentiable results' gradients to the inputs' gradients."""
    constants: list[Tensor] = field(default_factory=list)
    needs_grad: list[bool] = field(default_factory=list)
    """For each input."""
    differentiable: list[bool] = field(default_factory=list)
    """For each new result."""
    layouts: list[Layout | None] = field(default_factory=list)
    """For each new result."""
    results: list[int] = field(default_factory=list)
    """Where each of the graph's results is, among its inputs and then the new results."""
    written: list[int] = field(default_factory=list)
    """The inputs that it writes."""

    def graphs(self) -> list[fx.Graph]:
        return [self.forward] if self.backward is None else [self.forward, self.backward]

    def add_constant(self, x: Tensor) -> dict[fx.Graph, fx.Node]:
        """Give both graphs another input. Returns its node in each."""
        self.constants.append(x)
        inputs = self.forward.find_nodes(op="placeholder")
        with self.forward.inserting_after(inputs[-1]):
            nodes = {self.forward: self.forward.placeholder(f"constant_{len(inputs)}")}
        if self.backward is not None:  # it is saved first
            output: Any = self.forward.output_node()
            values, count = output.args[0], len(self.differentiable)
            output.args = ((*values[:count], nodes[self.forward], *values[count:]),)
            with self.backward.inserting_before():
                nodes[self.backward] = self.backward.placeholder(f"constant_{len(inputs)}")
        return nodes


def rehearse(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Recording:
    """Record a graph. Every rank calls this together, as the graph's collectives really run."""
    if not all(map(is_ordinary, inputs)):
        return Recording(["one of its inputs is sparse, nested, quantized or a tensor subclass"])
    if any(map(is_guarded, inputs)):
        return Recording(["one of its inputs is a view that had to be a copy"])
    devices = list({x.device for x in inputs if not (x.is_cpu or x.is_meta)})
    recorder, state = Recorder(devices), torch._C._dynamo.guards.GlobalStateGuard()
    with _leaving_no_mark(recorder, devices):
        leaves = _leaves(inputs)
        with torch.enable_grad():
            given = list(map(_standing_for, inputs, leaves))
        placeholders = list(map(recorder.add_input, leaves))
        with torch.set_grad_enabled(torch.is_grad_enabled()), recorder, HostReads(recorder):
            outputs = list(map(summed, graph(*given)))
        if not state.check():
            recorder.refuse("leaves one of torch's global settings changed")
        known = {id(x): x for x in (*given, *outputs)}
        new = list(known.values())[len(given) :]
        with torch.enable_grad():
            local = list(map(local_tensor, new))
        if not all(map(is_ordinary, local)):
            return Recording([*recorder.obstacles, "it returns a tensor that is not dense"])
        recorder.check_memory([*leaves, *local])
        written = [at for at, x in enumerate(leaves) if memory_of(x) in recorder.written]
        _check_aliases(recorder, inputs, given, written, new)
        with torch._C.DisableTorchFunction():  # an alias may have other strides in dims of size 1
            results = list(map(recorder.node_of, new))
        middle = len(recorder.graph.nodes)
        seeds, grads = _go_backward(recorder, leaves, [x for x in local if x.requires_grad])
        recorder.check_generators()

    nodes, sources = list(recorder.graph.nodes), [*placeholders, *recorder.constants]
    ahead = [node for node in nodes[:middle] if node.op != "placeholder"]
    behind = [node for node in nodes[middle:] if node.op != "placeholder"]
    used = {*grads, *(source for node in behind for source in node.all_input_nodes)}
    saved = [node for node in (*sources, *ahead) if node in used]
    return Recording(
        recorder.obstacles,
        _extract(sources, ahead, [*results, *saved]),
        _extract([*saved, *seeds], behind, grads) if seeds else None,
        list(recorder.constants.values()),
        [x.requires_grad for x in leaves],
        [x.requires_grad for x in local],
        list(map(layout_of, new)),
        [list(known).index(id(x)) for x in outputs],
        written,
    )


@contextmanager
def _leaving_no_mark(recorder: Recorder, devices: Sequence[torch.device]) -> Iterator[None]:
    kind = devices[0].type if devices else "cpu"
    with Observer.unheard(), torch.random.fork_rng(devices, device_type=kind):
        try:
            yield
        finally:
            with torch._C.DisableTorchFunction():
                for memory, before in recorder.written.values():
                    memory.copy_(before)


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Hide a block from activation checkpoints, which expect the same work when they recompute."""
    autograd: Any = torch._C._autograd
    with ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(False):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def _leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs' local tensors, cut off from their history and their hooks.

    Inputs that share memory get their own here, since in the next call they may not share it.
    """
    leaves, seen = [], set()
    with torch._C.DisableTorchFunction():
        for x in inputs:
            leaf = x.detach()
            if memory_of(x) in seen:
                memory = bytes_of(x).clone().untyped_storage()
                leaf = x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
            seen.add(memory_of(x))
            leaves.append(leaf.requires_grad_(x.requires_grad and not x.is_inference()))
    return leaves


def _standing_for(x: Tensor, leaf: Tensor) -> Tensor:
    """An alias of `leaf` with the layout of `x`. It is no leaf, so no gradient bucket takes it."""
    layout = layout_of(x)
    return rules.View(layout, Alias.apply)(leaf) if layout else Alias.apply(leaf)


def _check_aliases(
    recorder: Recorder,
    inputs: Sequence[Tensor],
    given: Sequence[Tensor],
    written: Sequence[int],
    new: Sequence[Tensor],
) -> None:
    """Refuse the writes and views that autograd cannot follow, as it sees a graph as one node."""
    memories = list(map(memory_of, inputs))
    for at in written:
        if memories.count(memories[at]) > 1:
            recorder.refuse("writes an input that shares its memory with another")
        if given[at].requires_grad:
            recorder.refuse("writes an input that needs a gradient")
    if len(recorder.written) > len(written):
        recorder.refuse("writes a tensor that is not among its operands")
    places = list(map(memory_of, (*given, *new)))
    for x in new:
        if is_guarded(x):
            recorder.refuse("returns a view that had to be a copy")
        if x.requires_grad and places.count(memory_of(x)) > 1:
            recorder.refuse("returns a view of an input or of another result, with a gradient")


def _go_backward(
    recorder: Recorder, leaves: Sequence[Tensor], roots: Sequence[Tensor]
) -> tuple[list[fx.Node], list[fx.Node | None]]:
    """Record a backward pass. Returns the nodes of the roots' gradients, and of the leaves'."""
    if not roots:
        return [], []
    seeds = [x.new_zeros(x.shape) for x in roots]
    nodes, needing = list(map(recorder.add_input, seeds)), [x for x in leaves if x.requires_grad]
    # Given tensors and not edges, torch would turn the function mode off for the whole pass.
    edges = [list(map(get_gradient_edge, each)) for each in (roots, needing)]
    before = len(recorder.written)
    try:
        with torch._C._DisableAutocast(), recorder, HostReads(recorder):
            found = torch.autograd.grad(edges[0], edges[1], seeds, allow_unused=True)
    except (RuntimeError, ValueError) as error:  # a program that never goes backward is still right
        recorder.refuse(f"cannot go backward: {error}")
        return [], []
    with torch._C.DisableTorchFunction():
        dense = [x for x in found if x is not None and is_ordinary(x)]
        recorder.check_memory(dense)
        if len(recorder.written) > before:
            recorder.refuse("writes an input in its backward pass")
        grads = {id(x): recorder.node_of(x) for x in dense}
    by_leaf = {id(leaf): grads.get(id(grad)) for leaf, grad in zip(needing, found, strict=True)}
    return nodes, [by_leaf.get(id(leaf)) for leaf in leaves]


def _extract(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node | None]
) -> fx.Graph:
    graph, copies = fx.Graph(), dict[Any, Any]({None: None})
    for at, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{at}")
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph

"""From a graph of the dense program to the graph of what this rank does.

It runs the graph on the real shards. A call that a rule serves with no data moved is written down
as its local op. Any other stays an eager call between two compiled parts.
"""

import operator
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, fx, is_grad_enabled
from torch.overrides import TorchFunctionMode

from shardplug import _torch
from shardplug._plugins.spellings import op_name
from shardplug._tensor.calls import Args, tensors_in
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.sharded import layout_of
from shardplug._tensor.sums import summed
from shardplug_compile import collectives
from shardplug_compile.steps import Call, eager_step


class _Listener(TorchFunctionMode):
    """Hears a node as dispatch does: `x + y` is `Tensor.add`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Args, args: Args = (), kwargs: Any = None
    ) -> Any:
        self.calls.append(call := Call(func, args, kwargs or {}))
        return call.result


class Lowering(fx.Interpreter):
    """Runs the dense graph, and builds the `local` one beside it."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # an op's error is raised as it is
        self.local = fx.Graph()
        self.breaks: list[str] = []
        """Why some calls stay eager."""
        self.obstacles: list[str] = []
        """Why the whole graph must. Mostly, nothing in it tracks the aliases of shards."""
        self.feeding: set[fx.Node] = set()
        """The nodes whose values reach a sharded op."""
        self._inputs = inputs
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._entries: dict[Any, fx.Node] = {}

    def run_node(self, n: fx.Node) -> Any:
        values = {source: self.env[source] for source in n.all_input_nodes}
        lists = [value for value in values.values() if not isinstance(value, Tensor)]
        if n.target is not operator.getitem and any(map(layout_of, tensors_in(lists))):
            self.obstacles.append(f"{n.name} takes a whole tuple of sharded results")
        if n.op != "output" and any(map(layout_of, values.values())):
            self._note_feeding(n)
            result = self._lower(n, values)
        else:
            self._nodes[n] = self.local.node_copy(n, self._nodes.__getitem__)
            result = super().run_node(n)
        if any(isinstance(x, GuardedTensor) for x in tensors_in(result)):
            self.obstacles.append(f"{n.name} is a view that had to be a copy")
        if n.op == "output" and _overlap(result, self._inputs):
            self.obstacles.append("it returns a view of a sharded input")
        return result

    def _note_feeding(self, n: fx.Node) -> None:
        sources = n.all_input_nodes
        for source in sources:
            if source not in self.feeding:
                self.feeding.add(source)
                sources += source.all_input_nodes

    def _lower(self, n: fx.Node, values: dict[fx.Node, Any]) -> Any:
        layouts = list(map(layout_of, values.values()))
        nodes = {id(value): self._nodes[source] for source, value in values.items()}
        with _Listener() as listener:
            result = super().run_node(n)
        calls = listener.calls
        call = calls[0] if len(calls) == 1 and calls[0].result is result else None
        name = op_name(call.func) if call else n.name
        written = [x for each in calls for x in each.written]
        if _overlap(written, self._inputs):
            self.obstacles.append(f"{name} writes a sharded input")
        if call and call.is_local and nodes.keys() >= set(map(id, call.operands)):
            sources = self._handed_over(call, [nodes[id(x)] for x in call.operands])
            self._nodes[n] = self.local.call_function(call.local_step(), sources)
        elif call and id(result) in nodes and not written and _torch.is_torchs_own(call.func):
            self._nodes[n] = nodes[id(result)]  # it had nothing to do, as a cast to the same dtype
        else:
            self.breaks.append(f"{name} moves data, or has no rule")
            if written or _overlap(result, values.values()):
                self.obstacles.append(f"{name} has no local form, and writes or views an operand")
            # A region's manager is a value of the graph until the region ends.
            if any(isinstance(value, AbstractContextManager) for value in self.env.values()):
                self.obstacles.append(f"{name} would break the graph in a region, such as autocast")
            results = list(map(layout_of, tensors_in(result)))
            step = eager_step(name, partial(_run_alone, n), layouts, results)
            self._nodes[n] = self.local.call_function(step, tuple(map(self._nodes.get, values)))
        return summed(result)  # a graph holds no pending sums

    def _handed_over(self, call: Call, sources: list[fx.Node]) -> tuple[fx.Node, ...]:
        """The operands, with the plain ones passed to local work as a rule passes them."""
        if (plan := call.plan) is None:
            return tuple(sources)
        group = collectives.name_of(plan.group)

        def hand_over(source: fx.Node, x: Tensor, at: int) -> fx.Node:
            if plan.is_added(plan.operands[at]):
                return self.local.call_function(collectives.as_term, (source, group))
            if layout_of(x) or not (x.requires_grad and is_grad_enabled()):
                return source
            # One gradient all-reduce for all uses, until the tensor is written.
            if (key := (source, x.grad_fn)) not in self._entries:
                self._entries[key] = self.local.call_function(collectives.enter, (source, group))
            return self._entries[key]

        return tuple(map(hand_over, sources, call.operands, range(len(sources))))


def _run_alone(node: Any, *values: Any) -> Any:
    """Run one node on these values of its inputs."""
    env = dict(zip(node.all_input_nodes, values, strict=True))
    args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _overlap(some: Any, others: Iterable[Any]) -> bool:
    """Whether a sharded tensor among `some` shares memory with one of the others."""
    with _torch.as_local():
        pairs = ((x, y) for x in tensors_in(some) for y in others if layout_of(x) and layout_of(y))
        return any(_torch.shares_storage(*pair) for pair in pairs)

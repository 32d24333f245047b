"""From a graph of the dense program to the graph of what this rank does.

It runs the graph on the real shards. A call that a rule serves with no data moved is written down
as its local op. Any other stays an eager call between two compiled parts.
"""

import operator
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from shardplug import Call, Group, Layout, Observer, layout_of, op_name, replicated
from shardplug.rules import map_tensors, tensors_in, written
from shardplug_compile.borders import is_guarded, reduced, to_locals, to_sharded

_Function = Callable[..., Any]
_SLOT = torch.empty(0, device="meta")  # keeps a tensor's place in a call, and not the tensor


class _Listener(Observer):
    """Notes the sharded calls that one node makes, without those that they make in turn."""

    def __init__(self) -> None:
        self.calls: list[tuple[Call, Any]] = []  # each with its result
        self._thread: int | None = threading.get_ident()

    def call(self, call: Call, proceed: Callable[[], Any]) -> Any:
        if self._thread != threading.get_ident():
            return proceed()
        thread, self._thread = self._thread, None
        try:
            self.calls.append((call, result := proceed()))
            return result
        finally:
            self._thread = thread


class Lowering(fx.Interpreter):
    """Runs the dense graph, and builds the `local` one beside it."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # an op's error is raised as it is
        self.local = fx.Graph()
        self.breaks: list[str] = []
        """Why some calls stay eager."""
        self.obstacles: list[str] = []
        """Why the whole graph must stay eager. Mostly, it cannot track aliases of shards."""
        self.feeding: set[fx.Node] = set()
        """The nodes whose values reach a sharded op."""
        self._inputs = inputs
        self._nodes: dict[fx.Node, fx.Node] = {}  # the local graph's node for each dense one
        self._replicated: dict[Any, fx.Node] = {}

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
        if any(map(is_guarded, tensors_in(result))):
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
        """Run a node that has a sharded operand, and add its local form to the graph."""
        layouts = list(map(layout_of, values.values()))
        nodes = {id(value): self._nodes[source] for source, value in values.items()}
        with _Listener() as listener:
            result = super().run_node(n)
        calls = listener.calls
        call = calls[0][0] if len(calls) == 1 and calls[0][1] is result else None
        call = call if call and _is_one_call(n, call) else None
        name = op_name(call.func) if call else n.name
        changed = [x for each, _ in calls for x in _written_by(each)]
        if _overlap(changed, self._inputs):
            self.obstacles.append(f"{name} writes a sharded input")
        operands = list(tensors_in((call.args, call.kwargs))) if call else []
        same_layouts = layouts == list(map(layout_of, values.values()))
        known = call and same_layouts and nodes.keys() >= set(map(id, operands))
        if known and call and call.func in (Tensor.detach, torch.detach):  # the core's own view
            self._nodes[n] = self.local.call_method("detach", (nodes[id(operands[0])],))
        elif known and call and call.runner and call.runner.is_local:
            sources = [nodes[id(x)] for x in operands]
            group = next(filter(None, layouts)).group
            for at in call.runner.replicated:
                sources[at] = self._replicate(sources[at], operands[at], group)
            self._nodes[n] = self.local.call_function(_local_step(call), tuple(sources))
        elif call and id(result) in nodes and not changed and _is_torchs_own(name):
            self._nodes[n] = nodes[id(result)]  # it had nothing to do, as a cast to the same dtype
        else:
            self.breaks.append(f"{name} moves data, or has no rule")
            if changed or _overlap(result, values.values()):
                self.obstacles.append(f"{name} has no local form, and writes or views an operand")
            # A region's manager is a value of the graph until the region ends.
            if any(isinstance(value, AbstractContextManager) for value in self.env.values()):
                self.obstacles.append(f"{name} would break the graph in a region, such as autocast")
            step = _eager_step(name, n, layouts, list(map(layout_of, tensors_in(result))))
            self._nodes[n] = self.local.call_function(step, tuple(map(self._nodes.get, values)))
        return reduced(result)

    def _replicate(self, source: fx.Node, x: Tensor, group: Group) -> fx.Node:
        """The node that sums a plain tensor's gradient. Its uses share one until it is written."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return source
        if (key := (source, x.grad_fn)) not in self._replicated:
            step = _traceable("sum_gradient", lambda x: replicated(x, group))
            self._replicated[key] = self.local.call_function(step, (source,))
        return self._replicated[key]


def _is_one_call(n: fx.Node, call: Call) -> bool:
    """Whether the node is that call and no more. Other code may also work on plain tensors."""
    is_operator = getattr(n.target, "__module__", None) == "_operator"
    return is_operator or n.op == "call_method" or n.target in (call.func, getattr)


def _is_torchs_own(name: str) -> bool:
    """Other ops may return an operand only for some of its values."""
    return name.startswith("torch.") and not name.startswith("torch.ops.")


def _written_by(call: Call) -> list[Tensor]:
    return [*written(call.func, call.args, call.kwargs), *tensors_in(call.kwargs.get("out"))]


def _local_step(call: Call) -> _Function:
    """The call as a function of its operands' local tensors."""
    runner, template = call.runner, map_tensors(lambda _: _SLOT, (call.args, call.kwargs))
    assert runner

    def step(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return runner.run_local(*map_tensors(lambda _: next(given), template))

    return _traceable("local_" + re.sub(r"\W", "_", op_name(call.func)), step)


def _traceable(name: str, function: _Function) -> _Function:
    """Have the compiler record the function's ATen ops, without reading its Python."""
    function.__name__ = function.__qualname__ = name
    return torch.compiler.allow_in_graph(function)


def _eager_step(
    name: str, node: Any, given: Sequence[Layout | None], expected: Sequence[Layout | None]
) -> _Function:
    """The node as a function of local tensors, which the compiler leaves to dispatch."""

    def step(*values: Any) -> Any:
        env = dict(zip(node.all_input_nodes, map(to_sharded, values, given), strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
        if node.op == "call_method":
            result = reduced(getattr(args[0], node.target)(*args[1:], **kwargs))
        else:
            result = reduced(node.target(*args, **kwargs))
        outputs = list(tensors_in(result))
        if not all(map(_are_alike, map(layout_of, outputs), expected)):
            raise RuntimeError(f"cannot compile {name}: its result's layout depends on the data")
        aliases = iter(to_locals(outputs))
        return map_tensors(lambda _: next(aliases), result)

    return torch.compiler.disable(step)


def _are_alike(one: Layout | None, other: Layout | None) -> bool:
    return (one and (one.bare, one.strides)) == (other and (other.bare, other.strides))


def _overlap(some: Any, others: Iterable[Any]) -> bool:
    """Whether a sharded tensor among `some` shares memory with one of the others."""
    storages = [x.untyped_storage() for x in tensors_in(some) if layout_of(x)]
    return any(y.untyped_storage() is each for each in storages for y in others if layout_of(y))

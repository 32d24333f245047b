"""Listens to the gradients that enter and leave one call's part of the program's autograd graph.

It adds only hooks, and no node, so that the program's gradients keep every bit.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug import Group, Layout, layout_of, to_local
from shardplug_debug._verify.dense import Part, as_local, local, unnoticed

_Edge = tuple[Any, int]  # a node, and which of its inputs
_autograd: Any = torch._C._autograd
backward_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward pass
_KEY = "shardplug.verify"


class _Route(NamedTuple):
    """How a gradient that leaves a call's nodes becomes that of an operand.

    Several calls may send theirs to the same nodes, which then sum or move them all at once.
    """

    operand: int
    layout: Layout | None
    """That of the gradient as it leaves."""
    sums: tuple[Group, ...] = ()
    """The axes over which it is only a term."""


def _edge(x: Tensor) -> _Edge | None:
    with as_local():
        if not x.requires_grad or x.is_inference():
            return None
        with torch.enable_grad():
            edge = torch.autograd.graph.get_gradient_edge(x)
        return edge.node, edge.output_nr


def in_tapped_node() -> bool:
    """Whether the backward function of some call's implementation is running."""
    node: Any = torch._C._current_autograd_node()
    return node is not None and any(tap.running for tap in node.metadata.get(_KEY, ()))


class Tap:
    """The hooks on one call's autograd nodes. It is made before the call, and attached after it.

    Those nodes refer to it, so it keeps no reference to them, which would make a cycle.
    """

    def __init__(self, operands: Sequence[Tensor], axes: Sequence[Group]) -> None:
        self.obstacle: str | None = None
        """Why what it hears would not be the call's whole gradient."""
        self.running = False
        self.seeds: dict[str, Part] = {}
        """The gradient of each output, as the backward pass brought it."""
        self.unrecorded: dict[str, int] = {}
        """The outputs that autograd takes for an operand as it was before, each with its index."""
        self._inputs = {edge: at for at, x in enumerate(operands) if (edge := _edge(x))}
        self._forms = [(layout_of(x), x.shape, x.dtype, x.device) for x in operands]
        self._first_node = _autograd._get_sequence_nr()
        self._axes, self._numbers = axes, {id(x): at for at, x in enumerate(operands)}
        self._grads: dict[_Route, Tensor | None] = {}  # the gradients so far
        self._inner: dict[str, Tensor] = {}  # what an output gets from the call's other outputs
        self._views: list[tuple[Tensor, int]] = []
        self._unwanted: set[int] = set()

    def attach(self, outputs: Mapping[str, Tensor], start: Callable[[], bool]) -> list[Any] | None:
        """Hook the call's nodes. Each first calls `start`, which says whether to listen.

        Returns the sums that `gradients` will take, or None if the call made no node.
        """
        ends: dict[_Edge, tuple[str, Any]] = {}
        for name, x in outputs.items():
            with as_local():
                if (edge := _edge(x)) in self._inputs:
                    self.unrecorded[name] = self._inputs[edge]
                elif edge and x.grad_fn and edge not in ends:
                    ends[edge] = name, layout_of(x)
                    if x._is_view():
                        self._views.append((x.detach(), x._version))
        nodes = list(dict.fromkeys(node for node, _ in ends))
        seen = set(nodes)
        for node in nodes:  # the loop appends each node's parents within the call
            taps = node.metadata.setdefault(_KEY, [])
            if node._sequence_nr() < self._first_node:
                # Autocast's cache does this, and so does a write to a view.
                self.obstacle = "it writes to a view, or shares autograd nodes with another call"
                for other in taps:
                    other.obstacle = other.obstacle or self.obstacle
                continue
            routes: dict[int, _Route | str] = {}
            for at, edge in enumerate(node.next_functions):
                if (route := self._route(edge)) is not None:
                    routes[at] = route
                    self._grads[route] = None
                elif edge[0] is not None and not hasattr(edge[0], "variable"):
                    if edge in ends:
                        routes[at] = ends[edge][0]
                    if edge[0] not in seen:
                        seen.add(edge[0])
                        nodes.append(edge[0])
            taps.append(self)
            own = {at: end for (other, at), end in ends.items() if other is node}
            node.register_prehook(partial(self._before, start, own))
            node.register_hook(partial(self._after, routes))
        shared = [x for x in self._grads if x != (x.operand, self._forms[x.operand][0], ())]
        return sorted(map(self._sort_key, shared)) if nodes else None

    def _route(self, edge: _Edge) -> _Route | None:
        """The route of an edge that leads to an operand, at once or through shared nodes."""
        sums: tuple[Group, ...] = ()
        while edge not in self._inputs and (axis := getattr(edge[0], "shardplug_sums_over", None)):
            sums, edge = (*sums, axis), edge[0].next_functions[0]
        index = self._inputs.get(edge)
        if index is None and (use := getattr(edge[0], "shardplug_use", None)):  # gradient bucket
            index, sums = self._numbers.get(id(use.leaf)), (*sums, *use.axes)
        elif index is None and (gather := getattr(edge[0], "shardplug_gathers", None)):
            source, layout, working = gather
            sums += tuple(axis for axis in working if not (layout and axis in layout.groups))
            index = self._numbers.get(id(source()))
            return None if index is None else _Route(index, layout, sums)
        return None if index is None else _Route(index, self._forms[index][0], sums)

    def _sort_key(self, route: _Route) -> tuple[int, str, list[int]]:
        """A key that puts the routes in the same order on all ranks."""
        places = [self._axes.index(x) if x in self._axes else -x.size for x in route.sums]
        return route.operand, str(route.layout), places

    def _before(self, start: Callable[[], bool], own: Mapping[int, Any], grads: Any) -> None:
        if start():
            self.running = True
            with unnoticed():
                for at, (name, layout) in own.items():
                    if grads[at] is not None:
                        self.seeds[name] = Part(_copy(grads[at]), layout)

    def _after(self, routes: Mapping[int, Any], grads: Any, _: Any) -> None:
        if self.running:
            self.running = False
            with unnoticed():
                for at, route in routes.items():
                    if grads[at] is not None:
                        sums: Any = self._inner if isinstance(route, str) else self._grads
                        old, new = sums.get(route), _copy(grads[at])
                        sums[route] = new if old is None else old + new

    def begin(self) -> None:
        """Forget the last backward pass, and see which gradients the running one will compute."""
        self.seeds, self._inner, self._grads = {}, {}, dict.fromkeys(self._grads)
        if any(view._version != version for view, version in self._views):
            self.obstacle = self.obstacle or "its result is a view that was later written in place"
        # An operand that no edge reaches gets no gradient, which must be compared too.
        reached = {route.operand for route in self._grads}
        self._unwanted = {
            at for (node, _), at in self._inputs.items() if at in reached and not _is_due(node)
        }

    def output_gradients(self) -> dict[str, Part]:
        """What the rest of the program sent to each output."""
        return {
            name: Part(x - self._inner[name] if name in self._inner else x, layout)
            for name, (x, layout) in self.seeds.items()
        }

    def gradients(self) -> dict[int, Part]:
        """The gradient that the call gave each operand. It takes the sums over the ranks."""

        def zeros(index: int, layout: Layout | None) -> Part:
            _, shape, dtype, device = self._forms[index]
            shape = layout.local_shape if layout else shape
            return Part(torch.zeros(shape, dtype=dtype, device=device), layout)

        totals = {index: zeros(index, self._forms[index][0]) for index in self._inputs.values()}
        for route in sorted(self._grads, key=self._sort_key):
            (total, layout), grad = totals[route.operand], self._grads[route]
            grad = zeros(route.operand, route.layout).local if grad is None else grad.contiguous()
            for axis in route.sums:
                axis.all_reduce(grad)
            if route.layout is not layout:
                grad = to_local(Part(grad, route.layout).whole(), layout)
            total += grad
        return {index: part for index, part in totals.items() if index not in self._unwanted}

    def release(self) -> None:
        """Let go of all tensors. The program may keep the graph's nodes for long."""
        self.seeds, self._inner, self._grads, self._inputs, self._views = {}, {}, {}, {}, []


def _copy(grad: Tensor) -> Tensor:
    """The engine and the program's hooks may write to a gradient later."""
    return local(grad).to_dense().resolve_conj().clone()


def _is_due(node: Any) -> bool:
    """Whether the running backward pass needs a node's gradient. It may not, given `inputs=`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True

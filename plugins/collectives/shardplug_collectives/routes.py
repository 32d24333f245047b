"""The autograd of `shardplug.collectives`, in which each rank's result is its own.

A collective is two nodes of the graph: its start and its wait. The backward pass meets them in the
other order, so the wait's node starts the reverse collective, and the start's node waits for it.
Whatever overlapped a collective therefore overlaps its gradient too.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardplug import Group, without_modes
from shardplug.collectives import Pending, differentiable
from shardplug.errors import CollectiveError, MismatchError

_as_local = torch._C.DisableTorchFunctionSubclass
_will_run = torch._C._will_engine_execute_node
_REVERSE = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


@dataclass(frozen=True)
class Route:
    """Where a collective takes a tensor's rows, which are its slices along `dim`."""

    name: str
    """What the caller asked for, such as "shift"."""
    kind: str
    """The collective of `Group` that carries it."""
    group: Group
    dim: int
    sizes: Sequence[int]
    """How many rows go to each rank."""
    out_sizes: Sequence[int]
    """How many rows come from each rank."""

    def reversed(self) -> "Route":
        """The route of the gradient."""
        kind = _REVERSE.get(self.kind, self.kind)
        return replace(self, kind=kind, sizes=self.out_sizes, out_sizes=self.sizes)


def send(x: Tensor, route: Route, blocking: bool) -> Pending[Tensor]:
    """Start a differentiable collective. A `blocking` one has ended when this returns."""
    group = route.group
    started, returning = list[Pending[Tensor]](), list[Pending[Tensor]]()

    def start(x: Tensor) -> Tensor:
        started.append(_send_data(x, route, blocking))
        return x.new_empty(0)  # it only links the two nodes

    link = differentiable(x, group, start, lambda _: returning.pop().wait())
    data, turn = started.pop(), _turn(group)
    if not link.requires_grad:
        return data

    def wait() -> Tensor:
        label = f"{route.name} (the group's collective {turn}"
        label += ")" if turn == _turn(group) else f", waited for after {_turn(group)})"
        step, order = _Step(label), _orders.setdefault(group, _BackwardOrder())

        def start_reverse(grad: Tensor, anchor: Tensor) -> list[Tensor]:
            order.check(step, group)
            returning.append(send(depend_on(grad, [anchor]), route.reversed(), blocking))
            return [grad.new_empty(0)]

        # The start decided that there is a gradient, whatever the mode is by now.
        with _as_local(), torch.inference_mode(False), torch.enable_grad():
            out = _Anchored.apply(data.wait, start_reverse, link)[0]
        order.steps[out.grad_fn] = step
        return out

    return Pending(wait)


def _turn(group: Group) -> int | None:
    """How many collectives the group has begun."""
    return group.position[0] if group.position else None


def _send_data(x: Tensor, route: Route, blocking: bool) -> Pending[Tensor]:
    group, kind, dim = route.group, route.kind, route.dim
    if kind == "all_reduce":
        if not blocking:
            return group.start_all_reduce(x)
        return _done(torch.ops.shardplug.all_reduce.default(x, group.name))
    rows = x.detach().movedim(dim, 0)
    row = rows.shape[1:]
    sizes, out_sizes = ([n * row.numel() for n in each] for each in (route.sizes, route.out_sizes))
    args = {"all_gather": [out_sizes], "reduce_scatter": [sizes]}.get(kind, [sizes, out_sizes])
    if blocking:
        flat = _done(getattr(group, kind)(rows, *args))
    else:
        flat = getattr(group, f"start_{kind}")(rows, *args)
    count = route.sizes[group.rank] if kind == "reduce_scatter" else sum(route.out_sizes)
    return Pending(lambda: flat.wait().view(count, *row).movedim(0, dim).contiguous().detach())


def _done(result: Tensor) -> Pending[Tensor]:
    return Pending(lambda: result)


def depend_on(x: Tensor, others: Sequence[Tensor]) -> Tensor:
    """An alias of `x` whose backward passes, of every order, reach each of the others."""
    others = [other for other in others if other.requires_grad]
    if not (others and torch.is_grad_enabled()):
        return x
    with _as_local():
        zeros = [other.new_zeros(()).expand(other.shape) for other in others]

        def backward(grad: Tensor, anchor: Tensor) -> list[Tensor]:
            return [depend_on(each, [grad, anchor]) for each in (grad, *zeros)]

        return _Anchored.apply(x.detach, backward, x, *others)[0]


class _Anchored(torch.autograd.Function):
    """A node whose backward is also given an *anchor*: an empty output of that same node.

    What depends on the anchor leads back to this node in a second backward pass. So the ranks reach
    the same collectives then too, even where a gradient is a constant on some of them.

    Saving the anchor serves activation checkpointing as well. Every rank then recomputes up to
    the last collective, and does so before it sends a gradient, whatever else it has saved.
    """

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], Tensor], backward: Any, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = forward()
        ctx.gradients = backward
        ctx.save_for_backward(anchor := out.new_empty(0))
        return out, anchor

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (anchor,) = ctx.saved_tensors  # with dispatch still on, which a recomputation needs
        with _as_local():
            return None, None, *ctx.gradients(grad, anchor)


@dataclass(eq=False)
class _Step:
    """One collective that a backward pass may reach."""

    label: str
    """The same on every rank."""
    backward: int = -1
    """The id of the last backward pass that reached it."""


class _BackwardOrder:
    """Sees to it that a group's ranks send the same gradients, in the same order.

    Each rank builds its own graph. If one skipped a collective, or took two in another order, the
    ranks would wait for each other or, worse, swap the wrong gradients. So at the first one in a
    backward pass, they compare the lists of those that they will reach.
    """

    def __init__(self) -> None:
        self.steps = weakref.WeakKeyDictionary[Any, _Step]()
        """By their nodes, in the order of the waits. The engine takes the last one first."""
        self._agreed: list[_Step] = []
        self._backward = -1

    def check(self, step: _Step, group: Group) -> None:
        """Raise unless this is the next step on every rank."""
        step.backward = backward = torch._C._current_graph_task_id()
        if self._backward == backward and self._agreed[-1:] == [step]:
            self._agreed.pop()
            return
        steps = list(self.steps.items())
        rest = [each for node, each in steps if each.backward != backward and _will_run(node)]
        try:
            with without_modes(), group.agreeing("a backward pass") as facts:
                for count, each in enumerate([step, *rest[::-1]], 1):
                    facts[f"gradient {count} that it sends"] = each.label
        except (MismatchError, CollectiveError) as error:
            raise type(error)(
                f"{error}. Rank {group.rank} has come to the gradient of {step.label}. On every "
                "rank, the same collectives must need gradients, be waited for in the same order, "
                "and lead to the loss. Pass a result that a rank does not use to "
                "shardplug.collectives.depend_on"
            ) from None
        self._agreed, self._backward = rest, backward


_orders = weakref.WeakKeyDictionary[Group, _BackwardOrder]()

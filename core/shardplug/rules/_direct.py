"""Shorter ways to repeat a call in which no data moves."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardplug._tensor import entries, moves
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in
from shardplug._tensor.replays import Direct
from shardplug._tensor.sharded import ShardedTensor, layout_of, tag
from shardplug.rules._plan import Plan, is_foreign


def shortened(plan: Plan, args: Args) -> Any:
    """The best Runner for calls like this one, or NotImplemented until the plan has run."""
    if not plan.is_local or plan.foreign or any(map(plan.is_added, plan.operands)):
        return plan
    if not plan.summed and not plan.layouts:
        return NotImplemented  # the first run shows the result's layout
    places = [at for at, value in enumerate(args) if isinstance(value, Tensor)]
    flat = len(places) == len(plan.operands)  # no tensor is in a list, or passed by name

    def finish(out: Any, args: Args, kwargs: Kwargs) -> Any:
        given = list(map(args.__getitem__, places) if flat else tensors_in((args, kwargs)))
        if type(out) is Tensor:
            return plan.finish(out, 0, given, given, (args, kwargs))
        return plan.finish_all(out, given, given, (args, kwargs))

    layout = next(iter(plan.layouts.values()), None)
    if layout and (layout.order or plan.dims.view is not None):
        layout = None  # such a result may need a copy, or an alias
    direct = Direct(plan.op, None, layout, True, finish, None, plan)
    if not any(plan.moves):
        return direct
    plain = [at for at, x in zip(places, plan.operands, strict=False) if x.layout is None]

    # Handing over a plain operand matters only to autograd.
    def tracked(args: Args, kwargs: Kwargs) -> Any:
        entered = list(args)
        for at in plain:
            entered[at] = entries.enter(args[at], plan.group)
        return direct(tuple(entered), kwargs)

    return direct._replace(when_tracking=tracked if flat else plan)


def without_a_plan(op: Callable[..., Any], args: Args, kwargs: Kwargs) -> Direct | None:
    """Elementwise operands that are all cut alike need no plan, not even those of a grid."""
    layouts = list(map(layout_of, tensors_in((args, kwargs))))
    first = layouts[0]
    if is_foreign(op) or not first or any(not x or x.bare is not first.bare for x in layouts):
        return None
    if not first.shape and len(layouts) > 1:
        return None  # only the owner's local tensor is 0-dim, as masked_fill wants its value
    layout = first.fresh
    # Kernels keep the order of their operands' memory, so only other orders can need a copy.
    contiguous = all(x and x.is_contiguous for x in layouts)

    def tagged(out: Tensor) -> Tensor:
        return out if isinstance(out, ShardedTensor) else tag(moves.arranged(out, layout), layout)

    def finish(out: Any, args: Args, kwargs: Kwargs) -> Any:
        return out if type(out) is ShardedTensor else map_tensors(tagged, out)

    return Direct(op, None, None if layout.order else layout, not contiguous, finish)

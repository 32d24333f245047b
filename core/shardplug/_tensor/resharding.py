"""Any change of layout, as a few moves over one axis each. Callers have dispatch switched off."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from shardplug._collectives.axes import Axes, mesh_of
from shardplug._collectives.group import Group
from shardplug._layout.caches import cached
from shardplug._layout.layout import Layout
from shardplug._tensor import moves
from shardplug._tensor.gradient_sums import shared_sum_gradient

Step = Callable[[Tensor], Tensor]


@cached
def steps(
    source: Layout | None, target: Layout | None, working: Axes = (), pending: Axes = ()
) -> tuple[Step, ...]:
    """The moves that turn a local tensor of `source` into one of `target`. None means plain.

    The result is for work that differs over the `working` axes, so its gradient is summed over
    those that do not cut it. The tensor is a term of a sum over `pending`, which `target` cuts.
    """
    had, wanted = (source.groups if source else ()), (target.groups if target else ())

    def turn(axis: Group) -> int:
        """Cuts come before gathers, to keep the tensor small. A grid has no second axis."""
        if source and not source.cuts and axis in had:
            return -1
        if target and not target.cuts and axis in wanted:
            return 3
        return (axis in had) + (axis not in wanted)

    axes = mesh_of("move a tensor", (*had, *wanted, *working))
    whole = (axis for axis in axes if axis not in had and axis not in wanted)
    found: list[Step] = [partial(_summing_gradient, axis) for axis in whole]
    current = source
    for axis in sorted((axis for axis in axes if axis in had or axis in wanted), key=turn):
        old, new = current and current.along(axis), target and target.along(axis)
        if old and new and old.bare is new.bare:
            continue
        before, rest = current, current and current.without(axis)
        current = new.joined(rest) if new else rest
        line = current.line(axis) if current and new else None
        if before and old and line:
            found.append(partial(moves.redistribute, source=before.line(axis), target=line))
        elif before and old:
            gather = moves.gather_for_work if axis in working else moves.all_gather
            found.append(partial(gather, layout=before.line(axis)))
        elif line:
            cut = moves.reduce_scatter if axis in pending else moves.take_local
            found.append(partial(cut, layout=line))
    return tuple(found)


def _summing_gradient(axis: Group, x: Tensor) -> Tensor:
    return shared_sum_gradient(x, axis)


def run(plan: tuple[Step, ...], x: Tensor) -> Tensor:
    """Take the steps in turn."""
    for step in plan:
        x = step(x)
    return x

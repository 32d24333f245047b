"""What the view families share: planning from a layout, and views that need a move first."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, layout_of, op_name, rules
from shardplug.errors import UnsupportedOpError
from shardplug_ops._family import Family, Op, is_in_place
from shardplug_ops._shapes import Cut, axes_on, moved_to, recut, sharded_layout, spread

# A plan takes the tensor and gives the view. Dispatch caches those that are a `rules.View`.
ViewPlan = Callable[[Any], Any]


def planned(
    family: Family, names: str
) -> Callable[[Callable[..., ViewPlan]], Callable[..., ViewPlan]]:
    """Serve ops by a planner, which takes the op, a layout and the other arguments."""

    def register(planner: Callable[..., ViewPlan]) -> Callable[..., ViewPlan]:
        def plan(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> ViewPlan:
            args = _as_numbers(args)
            kwargs = {name: _as_numbers(value) for name, value in kwargs.items()}
            if (layout := layout_of(input)) is None:
                return lambda x: op(x, *args, **kwargs)
            found = planner(op, layout, *args, **kwargs)
            return _unless_it_keeps_a_gradient(found) if is_in_place(op) else found

        def rule(op: Op, **options: Any) -> Op:
            return rules.view(op, functools.partial(plan, op), mesh=True, **options)

        family.rule(rule, names)
        return planner

    return register


def _unless_it_keeps_a_gradient(in_place: ViewPlan) -> ViewPlan:
    def plan(x: Tensor) -> Any:
        if x.retains_grad or (x.is_leaf and x.grad is not None):
            raise UnsupportedOpError(
                "cannot change the shape of a sharded tensor in place while it keeps a gradient, "
                "which would stay in the old layout. Use the op that returns a view"
            )
        return in_place(x)

    return plan


def _as_numbers(value: Any) -> Any:
    """An argument that meta tensors can take: each tensor becomes the numbers that it holds."""
    if isinstance(value, Tensor):
        return tuple(value.tolist()) if value.ndim else operator.index(value)
    return tuple(map(_as_numbers, value)) if isinstance(value, list | tuple) else value


def view_layout(layout: Layout, meta: Tensor, cuts: Sequence[Cut] | None = None) -> Layout:
    """The layout of a view that the meta tensor describes. By default it has its base's cuts."""
    return recut(layout, meta.shape, layout.cuts if cuts is None else cuts, meta.stride())


def guarded_move(x: Tensor, target: Layout, name: str) -> Tensor:
    """A guarded copy of `x` in another layout, of which true views can then be taken."""
    source: Any = x
    copy: Any = moved_to(x, target.with_strides(sharded_layout(x).strides).fresh)
    return rules.guarded_copy(copy, source, name, x.copy_)


def after_move(
    op: Op, layout: Layout, dim: int, view: ViewPlan, off: Collection[int] = ()
) -> ViewPlan:
    """The plan for a view that is only possible once some axes cut `dim` evenly.

    Those are the axes that now cut the dims in `off`, or the one axis of a grid.
    """
    target = spread(layout, axes_on(layout, off) if layout.cuts else layout.groups, dim)
    return lambda x: view(guarded_move(x, target, op_name(op)))


def declined(x: Tensor) -> Any:
    """The plan that leaves a call to the fallback."""
    return NotImplemented


def probe(ndim: int) -> Tensor:
    """A tensor with no data, whose dim i has the size i + 2, to see where an op puts each dim."""
    return torch.empty(tuple(range(2, ndim + 2)), device="meta")

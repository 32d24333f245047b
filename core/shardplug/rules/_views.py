"""View ops, which give a local tensor's memory a new layout and never copy it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardplug._layout.layout import Layout
from shardplug._plugins.marker import sharded_op
from shardplug._tensor.calls import Args, Kwargs, copied, tensors_in
from shardplug._tensor.guards import GuardedTensor, guard_views
from shardplug._tensor.runners import Arguments, Rule, Runner
from shardplug._tensor.sharded import PendingTensor, tag
from shardplug._torch import as_local, replaying_views
from shardplug.rules import _faults


class View(Runner):
    """Makes a true alias: `func(local tensor, *args)` is this rank's part under `layout`.

    The layout, or one for each result, has the strides that the dense view would have.
    """

    _verify = False

    def __init__(
        self, layout: Layout | Sequence[Layout], func: Callable[..., Any], *args: Any
    ) -> None:
        self._op, self._fixed_args, self._layouts = func, args, layout
        layouts = [layout] if isinstance(layout, Layout) else layout
        if not all(each.local_shape.numel() for each in layouts):
            self._op = functools.partial(_empty_view, func)
        self._result_layout = layout if isinstance(layout, Layout) else None

    def __call__(self, x: Tensor) -> Any:
        x = x._summed() if type(x) is PendingTensor else x
        with as_local():
            out = self.run((x,), {})
        return guard_views(out, x) if isinstance(x, GuardedTensor) else out

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        if not isinstance(self._layouts, Layout):
            return tuple(map(tag, result, self._layouts))
        result._layout = self._layouts  # the op was in place, or had nothing to do
        return result


def _empty_view(func: Callable[..., Any], *args: Any) -> Any:
    """Make a view with no elements, whose gradient stays in the graph as the other ranks' does.

    Once the base is written, torch would use `as_strided`, whose gradient is then a constant. So a
    second derivative would skip the collectives behind it, on this rank alone.
    """
    with replaying_views():
        return func(*args)


def view(op: Callable[..., Any], plan: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The rule for views. `plan` takes the op's arguments, and returns a function of the first.

    It only decides, and may be asked twice. If it returns a View, that serves all later calls that
    have the same layout and the same other arguments. Pass `mesh=True` if it knows several cuts.
    """

    def prepare(args: Args, kwargs: Kwargs) -> View | None:
        if not args or next(tensors_in((args[1:], kwargs)), None) is not None:
            return None  # the plan may read the values of those tensors
        found = plan(*copied(args), **copied(kwargs))
        return found if type(found) is View else None

    def plan_anew(*args: Any, **kwargs: Any) -> Any:
        return plan(*args, **kwargs)(args[0]) if args else NotImplemented

    faults = functools.partial(_faults.in_functions, op, plan=plan)
    rule = Rule(op, prepare, plan_anew, rule_faults=faults, mesh=True, dims="moves")
    return sharded_op(op, **options)(rule)

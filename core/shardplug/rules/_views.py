"""View ops, which give a local tensor's memory a new layout and never copy it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardplug._layout.layout import Layout
from shardplug._plugins.marker import sharded_op
from shardplug._tensor.calls import Args, Kwargs, copied, tensors_in
from shardplug._tensor.guards import GuardedTensor, guard_views
from shardplug._tensor.replays import Direct
from shardplug._tensor.sharded import tag
from shardplug._torch import as_local


class View:
    """Makes a true alias: `func(local tensor, *args)` is this rank's part under `layout`.

    The layout, or one for each result, has the strides that the dense view would have.
    """

    def __init__(
        self, layout: Layout | Sequence[Layout], func: Callable[..., Any], *args: Any
    ) -> None:

        def finish(out: Any, args: Args, kwargs: Kwargs) -> Any:
            if not isinstance(layout, Layout):
                return tuple(map(tag, out, layout))
            out._layout = layout  # the op was in place, or had nothing to do
            return out

        self._run = Direct(
            func, args, layout if isinstance(layout, Layout) else None, False, finish
        )

    def __call__(self, x: Tensor) -> Any:
        with as_local():
            out = self._run((x,), {})
        return guard_views(out, x) if isinstance(x, GuardedTensor) else out


def view(op: Callable[..., Any], plan: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The rule for views. `plan` takes the op's arguments, and returns a function of the first.

    It only decides, and may be asked twice. If it returns a View, that serves all later calls that
    have the same layout and the same other arguments.
    """

    def by_plan(types: Args, args: Args, kwargs: Kwargs, process_group: Any) -> Any:
        return plan(*args, **kwargs)(args[0]) if args else NotImplemented

    def replay(args: Args, kwargs: Kwargs) -> Direct | None:
        if not args or next(tensors_in((args[1:], kwargs)), None) is not None:
            return None
        found = plan(*copied(args), **copied(kwargs))
        return found._run if type(found) is View else None

    by_plan.replay = replay  # type: ignore[attr-defined]
    return sharded_op(op, **options)(by_plan)

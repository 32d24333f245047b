"""The functions of local tensors that stand for sharded calls in a compiled graph."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug._layout.layout import Layout
from shardplug._plugins.spellings import op_name
from shardplug._tensor import dispatch, moves
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.replays import Direct
from shardplug._tensor.sharded import layout_of
from shardplug._tensor.sums import summed
from shardplug.rules._plan import Plan
from shardplug_compile import collectives
from shardplug_compile.borders import locals_of, tagged

Step = Callable[..., Any]

_SLOT = torch.empty(0, device="meta")  # keeps a tensor's place, and not the tensor


class Call:
    """One torch call, made eagerly, and what a rule did for it."""

    def __init__(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        self.func, self._arguments = func, (args, kwargs)
        self.operands = list(tensors_in(self._arguments))
        self.written = [*written(func, args, kwargs), *tensors_in(kwargs.get("out"))]
        layouts = list(map(layout_of, self.operands))
        self.result = func(*args, **kwargs)
        unchanged = layouts == list(map(layout_of, self.operands))
        runner = dispatch.runner_for(func, args, kwargs) if unchanged and any(layouts) else None
        self.plan: Plan | None = None
        #: What ran on the local tensors, and what a view passed it after the first.
        self._local: tuple[Step, Args | None] | None = None
        if func in (Tensor.detach, torch.detach):  # the core's own view
            self._local = Tensor.detach, ()
        elif isinstance(runner, Direct):
            self.plan, self._local = runner.plan, (runner.op, runner.fixed)
        elif isinstance(runner, Plan) and runner.is_local:
            self.plan, self._local = runner, (runner.op, None)

    @property
    def is_local(self) -> bool:
        """Whether it was the dense op on local tensors, with nothing moved before it."""
        return self._local is not None

    def local_step(self) -> Step:
        """The same call as a function of its operands' local tensors. It takes a sum at once."""
        assert self._local
        plan, (op, fixed) = self.plan, self._local
        template = map_tensors(lambda _: _SLOT, self._arguments)
        group = collectives.name_of(plan.group) if plan and plan.summed else None
        # Views and operands stay as they are. New results get the order in memory of their layout.
        results = [
            (fixed is not None or any(out is x for x in self.operands), layout_of(out))
            for out in tensors_in(self.result)
        ]

        def finish(out: Tensor, is_alias: bool, layout: Layout | None) -> Any:
            if group is not None:
                return collectives.total(out, group)
            if is_alias:
                return out
            return moves.arranged(out, layout) if layout else out.detach()

        def step(*tensors: Tensor) -> Any:
            given, expected = iter(tensors), iter(results)
            args, kwargs = map_tensors(lambda _: next(given), template)
            result = op(*args, **kwargs) if fixed is None else op(args[0], *fixed)
            return map_tensors(lambda out: finish(out, *next(expected)), result)

        step.__name__ = step.__qualname__ = "local_" + re.sub(r"\W", "_", op_name(self.func))
        return torch.compiler.allow_in_graph(step)


def eager_step(
    name: str, call: Step, given: Sequence[Layout | None], expected: Sequence[Layout | None]
) -> Step:
    """`call` as a function of local tensors that the compiler leaves to dispatch."""

    def step(*values: Any) -> Any:
        result = summed(call(*map(tagged, values, given)))
        outputs = list(tensors_in(result))
        if not all(map(_are_alike, map(layout_of, outputs), expected)):
            raise RuntimeError(f"cannot compile {name}: its result's layout depends on the data")
        aliases = iter(locals_of(outputs))
        return map_tensors(lambda _: next(aliases), result)

    return torch.compiler.disable(step)


def _are_alike(one: Layout | None, other: Layout | None) -> bool:
    return (one and (one.bare, one.strides)) == (other and (other.bare, other.strides))

"""From a description of an op to a plan for each kind of call, made once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug._layout.caches import remember
from shardplug._layout.layout import Layout
from shardplug._plugins.spellings import op_name
from shardplug._tensor import replays
from shardplug._tensor.calls import Args, Kwargs, copied, map_tensors, tensors_in, written
from shardplug._tensor.sharded import layout_of
from shardplug._tensor.sums import summed
from shardplug._torch import as_local
from shardplug.rules._choice import Operand
from shardplug.rules._dims import Dims
from shardplug.rules._direct import shortened
from shardplug.rules._plan import Plan

Describe = Callable[..., Dims | None]


class Rule:
    """An op with its description, and the plans made from that so far."""

    def __init__(
        self, op: Callable[..., Any], describe: Describe, local: Callable[..., Any] | None = None
    ) -> None:
        self.op, self.describe, self.local = op, describe, local or op
        self._plans: dict[Any, Plan | None] = {}

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        with as_local():
            plan = self._planned(args, kwargs)
            if plan is None or plan.is_too_big():
                return NotImplemented
            return plan(args, kwargs)

    def replay(self, args: Args, kwargs: Kwargs) -> Any:
        with as_local():
            plan = self._planned(args, kwargs)
        if plan is None or plan.split is None:
            return None
        return shortened(plan, args)

    def _planned(self, args: Args, kwargs: Kwargs) -> Plan | None:
        key = replays.call_key(args, kwargs, True)
        plan: Any = self._plans.get(key, NotImplemented)
        if plan is NotImplemented:
            return remember(self._plans, key, self._plan(args, kwargs))
        return plan

    def _plan(self, args: Args, kwargs: Kwargs) -> Plan | None:
        # Stand-ins keep data out of the decision, and tell apart two uses of one tensor.
        layouts: dict[Tensor, Layout | None] = {}

        def stand_in(x: Tensor) -> Tensor:
            layout = layout_of(x)
            shape, strides = (layout.shape, layout.strides) if layout else (x.shape, x.stride())
            meta = torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
            layouts[meta] = vars(meta)["_stands_for"] = layout
            return meta

        if any(x.layout is not torch.strided or x.is_nested for x in tensors_in((args, kwargs))):
            return None
        args, kwargs = map_tensors(stand_in, copied((args, kwargs)))
        dims = self.describe(*args, **kwargs)
        if dims is None:
            return None
        changed = set(written(self.op, args, kwargs))
        operands = [
            Operand(
                meta,
                tuple(dims.inputs.get(meta, ())),
                layout,
                meta in changed,
                meta in set(dims.aligned),
            )
            for meta, layout in layouts.items()
        ]
        return Plan(op_name(self.op), self.local, dims, operands)


def lift(func: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    """`func` for any kinds of tensor, without registering it: a step of a longer implementation.

    `describe` is as for `labelled`, and must not return None.
    """
    rule = Rule(func, describe)

    def lifted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = summed((args, kwargs))
        if not any(map(layout_of, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        result = rule(args, kwargs)
        if result is NotImplemented:
            raise RuntimeError(f"{op_name(func)} would gather more than SHARDPLUG_GATHER_LIMIT")
        return result

    return lifted

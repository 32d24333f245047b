"""One gather for an input that several weights use in turn, as q, k and v do.

Their gradients are then added on each rank, and take one reduce-scatter. Each axis keeps only its
latest gather, so all ranks agree on what is kept, and it takes little memory.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplug._collectives.group import Group
from shardplug._tensor import guards, resharding


class _Gathered(NamedTuple):
    source: "weakref.ref[Tensor]"
    facts: tuple[Any, ...]
    copy: Tensor
    stamp: tuple[object, ...]


_latest = weakref.WeakKeyDictionary[Group, list[_Gathered]]()


def moved_once(axis: Group, goal: Any, plan: tuple[resharding.Step, ...], x: Tensor) -> Tensor:
    """Run `plan` on `x`, unless that was the axis's last such move. `goal` says what it gives."""
    # Nothing counts the writes to an inference tensor.
    if x.is_inference() or torch.is_inference_mode_enabled():
        return resharding.run(plan, x)
    guards.count_writes()
    slot = _latest.setdefault(axis, [])
    tracked = x.requires_grad and torch.is_grad_enabled()
    facts = goal, tracked, x.grad_fn, guards.stamp(x)
    for last in slot:
        if last.source() is x and last.facts == facts and guards.stamp(last.copy) == last.stamp:
            return last.copy
    slot.clear()
    copy = resharding.run(plan, x)
    if node := copy.grad_fn:  # for tools that walk the graph: the layout, and the working axes
        node.shardplug_gathers = weakref.ref(x), *goal[1:3]  # type: ignore[attr-defined]
    slot.append(_Gathered(weakref.ref(x, lambda _: slot.clear()), facts, copy, guards.stamp(copy)))
    return copy

"""The moves that a compiled graph can hold: those of `_tensor.moves` that at most all-reduce."""

from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._tensor.moves import Step

_groups: dict[str, Group] = {}


def name_of(group: Group) -> str:
    """What stands for a group in a graph, which holds no objects."""
    _groups[group.process_group.group_name] = group
    return group.process_group.group_name


@torch.library.custom_op("shardplug::all_reduce", mutates_args=())
def _all_reduce(x: Tensor, group: str) -> Tensor:
    return _groups[group].all_reduce(x.clone(memory_format=torch.contiguous_format))


_all_reduce.register_fake(lambda x, group: x.new_empty(x.shape))
# Each rank compiles alone, so no compiler may drop, repeat or reorder a collective.
_torch.keep_in_order(_all_reduce)


def enter(x: Tensor, group: str) -> Any:
    return Step.apply(x, Tensor.detach, lambda grad: total(grad, group))


def total(x: Tensor, group: str) -> Any:
    return Step.apply(x, lambda x: _all_reduce(x, group), lambda grad: enter(grad, group))


def as_term(x: Tensor, group: str) -> Any:
    def back(grad: Tensor) -> Any:
        return Step.apply(grad, Tensor.detach, lambda second: as_term(second, group))

    return Step.apply(x, torch.zeros_like if _groups[group].rank else Tensor.clone, back)


torch.compiler.allow_in_graph([enter, as_term])

"""Converts between sharded tensors outside a compiled graph and plain, local ones inside it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardplug import Group, PartialTensor, ShardedTensor, layout_of, pending_groups


class Alias(torch.autograd.Function):
    """An alias that is no view, so that it keeps its hooks when it is written in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def alias(x: Tensor) -> Tensor:
    """A new object for a graph's result, which can then be given a layout and a class."""
    return Alias.apply(x) if x.requires_grad else x.detach()


def local_tensor(x: Tensor) -> Tensor:
    return x.local_tensor() if isinstance(x, ShardedTensor) else x


def summed(x: Any) -> Any:
    """Take a tensor's pending sum in place, as a graph's inputs and results must be whole sums."""
    if isinstance(x, PartialTensor):
        return x.reduce()
    if pending_groups(x):
        x.local_tensor()
    return x


def is_guarded(x: object) -> bool:
    return isinstance(x, ShardedTensor) and x.is_guarded_copy


def groups_among(values: Iterable[Any]) -> list[Group]:
    """The groups of the sharded tensors among the values, each once. They need not be a mesh."""
    layouts = filter(None, map(layout_of, values))
    return list(dict.fromkeys(group for layout in layouts for group in layout.groups))

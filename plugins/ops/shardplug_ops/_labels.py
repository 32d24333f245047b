"""The usual ways to label dims, for the descriptions of ops."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from shardplug.rules import Dims, Label
from shardplug_ops._shapes import cuts_of


def leading(x: Tensor, core: int) -> list[Label]:
    """Label the dims of `x` so that all may be split but the last `core`."""
    return list(range(x.ndim - core))


def apart_from(x: Tensor, dims: Collection[int]) -> list[Label]:
    """Label the dims of `x` so that all may be split but these, which are counted from 0."""
    return [None if dim in dims else dim for dim in range(x.ndim)]


def each_element(x: Tensor, *args: object, **kwargs: object) -> Dims:
    """The description of an op whose result starts with the dims of `x`, which may all be split."""
    return Dims({x: range(x.ndim)}, range(x.ndim))


def present(*pairs: tuple[object, Sequence[Label]]) -> dict[Tensor, Sequence[Label]]:
    """The labels of those operands that are tensors, rather than None or numbers."""
    return {x: labels for x, labels in pairs if isinstance(x, Tensor)}


def if_channels_last(*inputs: Tensor) -> Tensor | None:
    """Give `Dims.like` its value for an op whose result is channels-last if one of these is.

    Dropout draws its mask in the order of memory, so it would otherwise differ from dense.
    """
    for x in inputs:
        if (form := suggest_memory_format(x)) is not torch.contiguous_format:
            return torch.empty([2] * x.ndim, device="meta", memory_format=form)
    return None


def is_split_on(x: Tensor, dims: Collection[int]) -> bool:
    """Whether `x` is sharded along one of these dims. A grid is not."""
    return any(dim in dims for dim, _ in cuts_of(x))

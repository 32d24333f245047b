"""Ops whose sizes depend on a mask. They work on whole rows, so that each rank's part is a run."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import (
    Layout,
    Split,
    from_layout,
    from_local,
    full_tensor,
    layout_of,
    replicated,
    to_local,
)
from shardplug_ops._family import Family, Op, delivered

family = Family()


def _by_rows(*tensors: Tensor) -> tuple[Layout, Split]:
    """Choose a layout in which the ranks' elements, joined end to end, are in row-major order."""
    layouts = [layout for x in tensors if (layout := layout_of(x))]
    for layout in layouts:
        split = layout.split
        if split and layout.dim == 0 and list(split.owners) == sorted(split.owners):
            return layout.bare, split
    shape = layouts[0].shape
    split = Split.even(shape[0], layouts[0].group)
    return Layout(shape, 0, split), split


@family.serves("nonzero argwhere")
def _nonzero(op: Op, input: Tensor, *, as_tuple: bool = False) -> Any:
    if not input.ndim:
        return full_tensor(input).nonzero(as_tuple=as_tuple)  # type: ignore[call-overload]
    layout, split = _by_rows(input)
    found = to_local(input.detach(), layout).nonzero()
    found[:, 0] += split.spans[0][0] if split.spans else 0
    result = from_local(found, 0, split.group.process_group)
    return result.unbind(1) if as_tuple else result


@family.serves("nonzero_static")
def _nonzero_static(op: Op, input: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    found = input.nonzero()
    return F.pad(found, [0, 0, 0, size - len(found)], value=fill_value)


def _broadcast(input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"expected BoolTensor for mask, but got {mask.dtype}")
    shape = torch.broadcast_shapes(input.shape, mask.shape)
    return input.expand(shape), mask.expand(shape)


@family.serves("masked_select")
def _masked_select(op: Op, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = _broadcast(input, mask)
    if not input.ndim or not (layout_of(input) or layout_of(mask)):
        return full_tensor(input).masked_select(full_tensor(mask))
    layout, split = _by_rows(input, mask)
    found = to_local(input, layout).masked_select(to_local(mask, layout))
    return from_local(found, 0, split.group.process_group)


@family.serves("masked_scatter[_]")
def _masked_scatter(op: Op, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    values, mask = _broadcast(input, mask)
    if not values.ndim or not (layout_of(values) or layout_of(mask)):
        result = full_tensor(values).masked_scatter(full_tensor(mask), full_tensor(source))
    else:
        layout, split = _by_rows(values, mask)
        group, mask = split.group, to_local(mask, layout)
        counts = group.all_gather(mask.sum().view(1)).tolist()
        if sum(counts) > source.numel():
            raise RuntimeError("Number of elements of source < number of ones in mask")
        mine = replicated(source, group).flatten()[sum(counts[: group.rank]) :]
        result = from_layout(to_local(values, layout).masked_scatter(mask, mine), layout)
    return delivered(op, input, result)

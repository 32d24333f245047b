"""Ops whose sizes depend on a mask. They work on whole rows, so that a run of rows gives a run."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import (
    Layout,
    Split,
    from_layout,
    full_tensor,
    groups_of,
    layout_of,
    to_local,
)
from shardplug_ops._checks import assert_on_device
from shardplug_ops._family import Family, Op, written_back
from shardplug_ops._shapes import (
    even_cut,
    first_layout,
    joint_runs,
    leading_cuts,
    moved_to,
    recut,
    with_cuts,
)

family = Family()

_TOO_FEW = "Number of elements of source < number of ones in mask"


def _by_rows(*tensors: Tensor) -> Layout:
    """Choose a layout in which every axis cuts dim 0. One that does so already stays as it is."""
    shape = tensors[0].shape
    cuts = [cut for cut in leading_cuts(tensors) if cut[0] == 0]
    for group in groups_of(tensors):
        if all(split.group is not group for _, split in cuts):
            cuts.append(even_cut(shape, 0, group, cuts))
    return recut(first_layout(tensors), shape, cuts)


def _selected(layout: Layout, mask: Tensor) -> Layout:
    """The layout of a vector of the elements that a mask selects, given this rank's rows of it."""
    runs = joint_runs(layout, 0)

    def resized(sizes: list[int]) -> Layout:
        cuts = [
            (0, Split(zip(sizes, (owners[at] for _, _, owners in runs), strict=True), group))
            for at, group in enumerate(layout.groups)
        ]
        return recut(layout, [sum(sizes)], cuts)

    parts = mask.split([stop - start for start, stop in layout.spans(0)])
    none = mask.new_empty(0, dtype=torch.int64)
    counts = torch.cat([none, *(part.count_nonzero()[None] for part in parts)])
    one_each = resized([1] * len(runs))
    return resized(full_tensor(from_layout(counts, one_each)).tolist())


def _places(mask: Tensor, selected: Layout) -> Tensor:
    """`mask.nonzero()`. Its length is known, so the host need not wait for an accelerator again."""
    return mask.nonzero() if mask.is_cpu else mask.nonzero_static(size=selected.local_shape[0])


@family.serves("nonzero argwhere")
def _nonzero(op: Op, input: Tensor, *, as_tuple: bool = False) -> Any:
    if not input.ndim:
        return full_tensor(input).nonzero(as_tuple=as_tuple)  # type: ignore[call-overload]
    layout = _by_rows(input)
    local = to_local(input.detach(), layout)
    selected = _selected(layout, local)
    found = _places(local, selected)
    found[:, 0] = layout.positions(0, found.device)[found[:, 0]]
    result = with_cuts(found, selected)
    return result.unbind(1) if as_tuple else result


@family.serves("nonzero_static")
def _nonzero_static(op: Op, input: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    if not (input.ndim and input.numel()):
        return full_tensor(input).nonzero_static(size=size, fill_value=fill_value)
    # The first places are the least, so each rank sends only `size` candidates.
    flat, end = input.flatten(), input.numel()
    places = (torch.ones_like(flat, dtype=torch.int64).cumsum(0) - 1).masked_fill(flat == 0, end)
    first = full_tensor(places.topk(min(size, end), largest=False).values)
    first = F.pad(first, [0, size - len(first)], value=end)
    found = [first // input.shape[dim + 1 :].numel() % n for dim, n in enumerate(input.shape)]
    return torch.stack(found, 1).masked_fill(first[:, None] == end, fill_value)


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
    layout = _by_rows(input, mask)
    mask = to_local(mask, layout)
    local, selected = to_local(input, layout), _selected(layout, mask)
    found = local.masked_select(mask) if mask.is_cpu else local[_places(mask, selected).unbind(1)]
    return from_layout(found, selected)


@family.serves("masked_scatter[_]")
def _masked_scatter(op: Op, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    values, mask = _broadcast(input, mask)
    if not values.ndim or not (layout_of(values) or layout_of(mask)):
        result = full_tensor(values).masked_scatter(full_tensor(mask), full_tensor(source))
    elif mask.device.type != "cpu":
        result = _scattered_on_device(values, mask, source)
    else:
        layout = _by_rows(values, mask)
        mask = to_local(mask, layout)
        selected = _selected(layout, mask)
        if selected.shape[0] > source.numel():
            raise RuntimeError(_TOO_FEW)
        mine = to_local(source.flatten()[: selected.shape[0]], selected)
        result = from_layout(to_local(values, layout).masked_scatter(mask, mine), layout)
    return written_back(op, input, result)


def _scattered_on_device(values: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Every rank gets all of `source`, as the host would have to wait to learn its part."""
    if source.dtype is not values.dtype:
        raise RuntimeError(f"masked_scatter needs a source of {values.dtype}, not {source.dtype}")
    layout = _by_rows(values, mask)
    mask = moved_to(mask, layout)
    # Each element's number among those that are selected, from 1.
    numbers = to_local(mask.flatten().cumsum(0).reshape(mask.shape), layout)
    assert_on_device(numbers <= source.numel(), _TOO_FEW)
    whole = to_local(source, None, sum_gradient_over=layout.groups).flatten()
    found = F.pad(whole, [1, 0]).index_select(0, numbers.flatten()).view(numbers.shape)
    return from_layout(found.where(to_local(mask, layout), to_local(values, layout)), layout)

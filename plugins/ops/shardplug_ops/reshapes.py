"""Views that keep the order of the elements and change the shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, op_name
from shardplug.rules import View
from shardplug_ops._family import Family, Op
from shardplug_ops._local import unviewed, viewed
from shardplug_ops._shapes import MAX_RUNS, even_layout, moved_to, sharded_layout, wrap_dims
from shardplug_ops._viewing import Plan, after_move, declined, guarded_move, planned, view_layout

family = Family()


@planned(family, "view reshape flatten unflatten ravel")
def _reshape(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> Plan:
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return lambda x: _retyped(x, *args, **kwargs)
    meta = layout.meta()
    out = op(meta, *args, **kwargs)
    if out is meta:
        return lambda x: x
    if out.untyped_storage() is not meta.untyped_storage():
        # Dense torch copies here, so no later write may reach the base.
        if op is torch.ravel:
            return lambda x: viewed(_reshaped_copy(x, out.shape))
        return lambda x: _reshaped_copy(x, out.shape)
    if target := _refolded(layout, out.shape):
        return View(target.with_strides(out.stride()), Tensor.view, *(target.local_shape or [()]))
    return lambda x: _by_moving(x, out.shape, lambda x, to: guarded_move(x, to, op_name(op)))


def _reshaped_copy(x: Tensor, shape: torch.Size) -> Tensor:
    """As in torch, the result is no view of the copy."""
    x = x.clone(memory_format=torch.contiguous_format)
    if target := _refolded(sharded_layout(x), shape):
        return View(target, torch.ops.aten._unsafe_view.default, target.local_shape)(x)
    return unviewed(_by_moving(x, shape, moved_to))


def _by_moving(x: Tensor, shape: torch.Size, move: Callable[[Tensor, Layout], Tensor]) -> Tensor:
    """Reshape where the cuts fall inside what becomes one row."""
    layout = sharded_layout(x)

    def even(shape: Sequence[int], dim: int) -> Layout:
        return even_layout(shape, dim, layout.group)

    def outermost(shape: Sequence[int]) -> int:
        return next((dim for dim, size in enumerate(shape) if size > 1), 0)

    # Best is to shift the cuts a little, as from the middle of a head to its edge.
    wanted = (_refolded(even(shape, dim), x.shape) for dim, size in enumerate(shape) if size > 1)
    options = sorted(filter(None, wanted), key=lambda option: option.dim != layout.dim)
    if options:
        return move(x, options[0]).reshape(shape)
    # Else by way of one dim, where any cut is possible.
    rows = even(x.shape, outermost(x.shape))
    flat = (x if layout.bare is rows else move(x, rows)).reshape(-1)
    target = _refolded(even(shape, outermost(shape)), flat.shape)
    assert target is not None
    return move(flat, target).view(shape)


def _refolded(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout of the same elements under another shape, if that splits one dim."""
    group = layout.group
    if tuple(shape) == layout.shape:
        return layout.bare
    if not math.prod(shape):
        return even_layout(shape, 0, group)
    if layout.split is None or layout.dim is None:
        return None if layout.shape else Layout.owned(shape, layout.boxes[0].rank, group)
    # In row-major order, ownership is a pattern that repeats once for each outer index.
    inner = math.prod(layout.shape[layout.dim + 1 :])
    pattern = layout.split.scaled(inner)
    assert pattern is not None
    spans = [(math.prod(shape[dim:]), dim) for dim in range(len(shape))]
    if len(pattern.owners) == 1:
        dims = [dim for span, dim in spans if span == pattern.length and shape[dim] > 1]
        if not dims:
            return Layout.owned(shape, pattern.owners[0], group)
        return Layout(shape, dims[0], Split([(shape[dims[0]], pattern.owners[0])], group))
    for span, dim in spans:
        period = math.gcd(span, pattern.length)
        runs = pattern.runs(0, period)
        if max(span, pattern.length) // period * len(runs) > MAX_RUNS and span != pattern.length:
            continue
        if Split(runs * (pattern.length // period), group) is not pattern:
            continue
        if split := Split(runs * (span // period), group).scaled(1, span // shape[dim]):
            return Layout(shape, dim, split)
    return None


def _retyped(x: Tensor, dtype: torch.dtype) -> Any:
    layout = sharded_layout(x)
    if dtype.itemsize == x.dtype.itemsize:
        return View(layout, Tensor.view, dtype)(x)
    out = layout.meta(x.dtype).view(dtype)
    if layout.split and layout.dim is not None and layout.dim != x.ndim - 1:
        return View(view_layout(out, layout.dim, layout.split), Tensor.view, dtype)(x)
    if x.ndim <= 1:
        return NotImplemented
    return after_move(Tensor.view, layout, 0, lambda x: x.view(dtype))(x)


@family.serves("view_as reshape_as")
def _reshaped_as(op: Op, input: Tensor, other: Tensor) -> Tensor:
    return (Tensor.view if op is Tensor.view_as else Tensor.reshape)(input, other.shape)


@planned(family, "unsqueeze[_]")
def _unsqueeze(op: Op, layout: Layout, dim: int) -> Plan:
    out = layout.meta().unsqueeze(dim)
    if layout.split is None or layout.dim is None:
        return _reshape(op, layout, dim) if op is torch.unsqueeze else declined
    return View(
        view_layout(out, layout.dim + (dim % out.ndim <= layout.dim), layout.split), op, dim
    )


@planned(family, "squeeze[_]")
def _squeeze(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> Plan:
    out = layout.meta().squeeze(*args, **kwargs)
    asked = [*args, *kwargs.values()]
    named = wrap_dims(asked if len(asked) != 1 else asked[0], len(layout.shape))
    gone = tuple(dim for dim in named if layout.shape[dim] == 1 and out.ndim < len(layout.shape))
    if layout.split is None or layout.dim is None or layout.dim in gone:
        return _reshape(Tensor.view, layout, out.shape) if op is torch.squeeze else declined
    # The dims are named, since a local tensor may have other dims of size 1.
    return View(
        view_layout(out, layout.dim - sum(d < layout.dim for d in gone), layout.split), op, gone
    )


@family.serves("atleast_1d atleast_2d atleast_3d VF.atleast_1d VF.atleast_2d VF.atleast_3d")
def _at_least(op: Op, *tensors: Any) -> Any:
    def one(x: Tensor) -> Tensor:
        shape = op(torch.empty(x.shape, device="meta")).shape
        return x if shape == x.shape else x.view(shape)

    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return one(tensors[0])
    return tuple(map(one, tensors[0] if len(tensors) == 1 else tensors))

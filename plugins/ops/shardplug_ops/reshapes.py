"""Views that keep the order of the elements and change the shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, op_name, reshard
from shardplug.rules import View, cached, guarded_copy
from shardplug_ops._family import Family, Op
from shardplug_ops._local import unviewed, viewed
from shardplug_ops._shapes import (
    MAX_RUNS,
    Cut,
    axes_on,
    even_cut,
    even_layout,
    moved_to,
    recut,
    sharded_layout,
    spread,
    wrap_dims,
)
from shardplug_ops._viewing import (
    ViewPlan,
    after_move,
    declined,
    guarded_move,
    planned,
    view_layout,
)

family = Family()


@planned(family, "view reshape flatten unflatten ravel")
def _reshape(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> ViewPlan:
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
    name = op_name(op)
    if source := _foldable(layout, out.shape):
        return lambda x: guarded_move(x, source, name).reshape(out.shape)
    return lambda x: guarded_copy(
        _by_one_dim(x, out.shape, out.stride()), x, name, lambda new: x.copy_(new.reshape(x.shape))
    )


def _reshaped_copy(x: Tensor, shape: torch.Size) -> Tensor:
    """As in torch, the result is no view of the copy."""
    x = x.clone(memory_format=torch.contiguous_format)
    layout = sharded_layout(x)
    if target := _refolded(layout, shape):
        return View(target, torch.ops.aten._unsafe_view.default, target.local_shape)(x)
    if source := _foldable(layout, shape):
        return unviewed(moved_to(x, source).view(shape))
    return _by_one_dim(x, shape)


@cached
def _foldable(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """A layout that can take the new shape, in which only the axes that are in the way differ.

    They are in the way where they cut inside what becomes one row.
    """
    if not shape:
        return layout.along(layout.groups[0])  # a 0-dim tensor has only one axis
    before = {cut[1].group: cut for cut in layout.cuts}
    after = {
        group: new for group, cut in before.items() if (new := _follow(cut, layout.shape, shape))
    }
    for group in [group for group in layout.groups if group not in after]:
        long = (dim for dim, size in enumerate(shape) if size > 1)
        wanted = [even_cut(shape, dim, group, after.values()) for dim in long]
        options = [(old, new) for new in wanted if (old := _follow(new, shape, layout.shape))]
        if not options:
            return None
        # Best is to shift the cuts a little, as from the middle of a head to its edge.
        near = [(old, new) for old, new in options if group in axes_on(layout, [old[0]])]
        before[group], after[group] = (near or options)[0]
    source = recut(layout, layout.shape, list(before.values()))
    return source if _refolded(source, shape) else None


def _by_one_dim(x: Tensor, shape: torch.Size, strides: Sequence[int] | None = None) -> Any:
    """A reshaped copy, made by way of one dim, where any cut is possible."""
    layout, flat = sharded_layout(x), [x.numel()]
    free = [
        cut[1].group
        for cut in layout.cuts
        if _follow(cut, x.shape, shape) and _follow(cut, x.shape, flat)
    ]
    outermost = next(dim for dim, size in enumerate(x.shape) if size > 1)
    rows = spread(layout, [group for group in layout.groups if group not in free], outermost)
    x = moved_to(x, rows).reshape(flat)
    source = _foldable(sharded_layout(x), shape)
    assert source is not None
    x = moved_to(x, source).view(shape)
    return reshard(x, sharded_layout(x).with_strides(strides))


@cached
def _refolded(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The layout of the same elements under another shape, if each axis still cuts one dim."""
    if tuple(shape) == layout.shape:
        return layout.bare.with_roles(layout.roles)
    if not (shape and layout.shape):
        if len(layout.groups) > 1:
            return None
        return Layout.owned(shape, layout.boxes[0].rank, layout.group)
    if not layout.cuts:
        return None if math.prod(shape) else even_layout(shape, 0, layout.group)
    cuts = [new for cut in layout.cuts if (new := _follow(cut, layout.shape, shape))]
    return recut(layout, shape, cuts) if len(cuts) == len(layout.cuts) else None


def _follow(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """The cut of the `new` shape that gives each rank the same elements, if there is one."""
    dim, split = cut
    group = split.group
    if tuple(old[: dim + 1]) == tuple(new[: dim + 1]):
        return cut
    if not math.prod(new):
        return 0, Split.even(new[0], group)
    # In row-major order, ownership is a pattern that repeats once for each outer index.
    pattern = split.scaled(math.prod(old[dim + 1 :]))
    assert pattern is not None
    spans = [(math.prod(new[dim:]), dim) for dim in range(len(new))]
    if len(pattern.owners) == 1:
        dim = next((dim for span, dim in spans if span == pattern.length and new[dim] > 1), 0)
        return dim, Split([(new[dim], pattern.owners[0])], group)
    for span, dim in spans:
        period = math.gcd(span, pattern.length)
        runs = pattern.runs(0, period)
        if max(span, pattern.length) // period * len(runs) > MAX_RUNS and span != pattern.length:
            continue
        if Split(runs * (pattern.length // period), group) is not pattern:
            continue
        if folded := Split(runs * (span // period), group).scaled(1, span // new[dim]):
            return dim, folded
    return None


def _retyped(x: Tensor, dtype: torch.dtype) -> Any:
    layout, last = sharded_layout(x), [x.ndim - 1]
    if dtype.itemsize == x.dtype.itemsize:
        return View(layout, Tensor.view, dtype)(x)
    out = layout.meta(x.dtype).view(dtype)
    if layout.cuts and not axes_on(layout, last):
        return View(view_layout(layout, out), Tensor.view, dtype)(x)
    if x.ndim <= 1:
        return NotImplemented
    return after_move(Tensor.view, layout, 0, lambda x: x.view(dtype), off=last)(x)


@family.serves("view_as reshape_as", dims="moves")
def _reshaped_as(op: Op, input: Tensor, other: Tensor) -> Tensor:
    return (Tensor.view if op is Tensor.view_as else Tensor.reshape)(input, other.shape)


@planned(family, "unsqueeze[_]")
def _unsqueeze(op: Op, layout: Layout, dim: int) -> ViewPlan:
    out = layout.meta().unsqueeze(dim)
    if not layout.cuts:
        return _reshape(op, layout, dim) if op is torch.unsqueeze else declined
    cuts = [(own + (dim % out.ndim <= own), split) for own, split in layout.cuts]
    return View(view_layout(layout, out, cuts), op, dim)


@planned(family, "squeeze[_]")
def _squeeze(op: Op, layout: Layout, *args: Any, **kwargs: Any) -> ViewPlan:
    out = layout.meta().squeeze(*args, **kwargs)
    asked = [*args, *kwargs.values()]
    named = wrap_dims(asked if len(asked) != 1 else asked[0], len(layout.shape))
    gone = tuple(dim for dim in named if layout.shape[dim] == 1 and out.ndim < len(layout.shape))
    if not layout.cuts or axes_on(layout, gone):
        return _reshape(Tensor.view, layout, out.shape) if op is torch.squeeze else declined
    cuts = [(own - sum(dim < own for dim in gone), split) for own, split in layout.cuts]
    # The dims are named, since a local tensor may have other dims of size 1.
    return View(view_layout(layout, out, cuts), op, gone)


@family.serves("atleast_1d atleast_2d atleast_3d VF.atleast_1d VF.atleast_2d VF.atleast_3d")
def _at_least(op: Op, *tensors: Any) -> Any:
    def one(x: Tensor) -> Tensor:
        shape = op(torch.empty(x.shape, device="meta")).shape
        return x if shape == x.shape else x.view(shape)

    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return one(tensors[0])
    return tuple(map(one, tensors[0] if len(tensors) == 1 else tensors))

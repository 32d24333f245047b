"""Views of part of a tensor: basic indexing, `narrow`, `select`, `split` and their kin."""

import functools
import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split
from shardplug.rules import View
from shardplug_ops._family import Family, Op
from shardplug_ops._shapes import (
    Cut,
    axes_on,
    changed_on,
    even_cut,
    joint_runs,
    own_part,
    recut,
    splits_on,
    wrap_dim,
)
from shardplug_ops._viewing import ViewPlan, after_move, guarded_move, planned, view_layout

family = Family()

# Integers, slices, None and Ellipsis.
Index = tuple[Any, ...]
ALL = slice(None)


def slice_plan(layout: Layout, index: Index) -> ViewPlan:
    """The plan for `x[index]`, where `x` has this layout."""
    out = layout.meta()[index]
    if not layout.shape:
        return lambda x: x.view(out.shape)
    if not layout.cuts:
        return after_move(Tensor.__getitem__, layout, 0, lambda x: x[index])
    items = _one_for_each_dim(index, len(layout.shape))
    places = [at for at, item in enumerate(items) if item is not None]
    cut_dims = {dim: places[dim] for dim, _ in layout.cuts}
    if picked := {dim: at for dim, at in cut_dims.items() if type(items[at]) is int}:
        # The row stays with its owner, so that writes reach it.
        for dim, at in picked.items():
            row = items[at] % layout.shape[dim]
            items[at] = slice(row, row + 1)
        return lambda x: x[tuple(items)].view(out.shape)
    cuts = []
    for dim, at in cut_dims.items():
        rows = range(layout.shape[dim])[items[at]]
        if (local := _local_slice(layout, dim, rows)) is None:
            return _after_recut(layout, dim, rows.step, index)
        items[at] = local
        kept = sum(type(item) is not int for item in items[:at])
        cuts += [(kept, _taken(split, rows)) for split in splits_on(layout, dim)]
    return View(view_layout(layout, out, cuts), Tensor.__getitem__, tuple(items))


def _one_for_each_dim(index: Index, ndim: int) -> list[Any]:
    rest = [ALL] * (ndim - sum(item is not None and item is not ... for item in index))
    at = index.index(...) if ... in index else len(index)
    return [*index[:at], *rest, *(item for item in index[at:] if item is not ...)]


def _between(rows: range, start: int, stop: int) -> range:
    """Those of the rows that lie in `start:stop`."""
    first, last = (len(range(rows.start, edge, rows.step)) for edge in (start, stop))
    return rows[first:last]


def _taken(split: Split, rows: range) -> Split:
    """Who owns each of these rows of a dim."""
    if rows.step == 1:
        return Split(split.runs(rows.start, rows.stop), split.group)
    return Split(((len(_between(rows, *run)), owner) for *run, owner in split), split.group)


def _local_slice(layout: Layout, dim: int, rows: range) -> slice | None:
    """This rank's slice for some rows of a dim, if they are a slice on every rank."""
    if rows.step == 1 or len(rows) <= 1:
        return slice(
            *map(own_part(layout, dim).local_position, [rows.start, rows.start + len(rows)])
        )
    passed, held = Counter[tuple[int, ...]](), dict[tuple[int, ...], range]()
    for start, stop, owner in joint_runs(layout, dim):
        inside, before = _between(rows, start, stop), held.setdefault(owner, range(0))
        first = inside.start - start + passed[owner]
        passed[owner] += stop - start
        if inside and before and first != before[-1] + rows.step:
            return None
        if inside:
            last = first + (len(inside) - 1) * rows.step
            held[owner] = range(before.start if before else first, last + 1, rows.step)
    # Dense strides that let this dim fold into an outer one must do so on each rank as well.
    folds = layout.shape[:dim].numel() != 1 and len(rows) * rows.step == layout.shape[dim]
    if folds and any(len(own) * rows.step != passed[owner] for owner, own in held.items()):
        return None
    mine = held.get(tuple(split.group.rank for split in splits_on(layout, dim)), range(0))
    return slice(mine.start, mine.stop, rows.step)


def _after_recut(layout: Layout, dim: int, step: int, index: Index) -> ViewPlan:
    """Move the axes that do not cut the dim at multiples of the step, so that they do."""
    whole, rest = divmod(layout.shape[dim], step)
    cuts = [cut for cut in layout.cuts if cut[0] != dim]
    in_steps: list[Cut] = []
    for split in splits_on(layout, dim):
        group = split.group
        kept = Split(split.runs(0, whole * step), group).scaled(1, step)
        in_steps.append((0, kept) if kept else even_cut([whole], 0, group, in_steps))
        runs = [(size * step, owner) for size, owner in in_steps[-1][1].runs()]
        cuts.append((dim, Split([*runs, (rest, runs[-1][1])], group)))
    target = recut(layout, layout.shape, cuts)
    return lambda x: guarded_move(x, target, "a slice with a step")[index]


def _at(dim: int, item: Any) -> Index:
    return (*[ALL] * dim, item)


@planned(family, "narrow")
def _narrow(op: Op, layout: Layout, dim: int, start: int, length: int) -> ViewPlan:
    op(layout.meta(), dim, start, length)  # checks the arguments
    start += layout.shape[dim] * (start < 0)
    return slice_plan(layout, _at(wrap_dim(dim, len(layout.shape)), slice(start, start + length)))


@planned(family, "select")
def _select(op: Op, layout: Layout, dim: int, index: int) -> ViewPlan:
    op(layout.meta(), dim, index)  # checks the arguments
    return slice_plan(layout, _at(wrap_dim(dim, len(layout.shape)), int(index)))


@planned(family, "split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")
def _split(op: Op, layout: Layout, *args: Any, dim: int = 0, **kwargs: Any) -> ViewPlan:
    if len(args) == 2:
        args, dim = args[:1], args[-1]
    # `Tensor.split` and `torch.split` name their size differently.
    outs = op(layout.meta(), *args, *kwargs.values(), dim)
    dim = wrap_dim(dim, len(layout.shape))
    sizes = [out.shape[dim] for out in outs]
    # The unsafe forms give aliases that autograd does not take for views.
    cut: Op = Tensor.unsafe_split_with_sizes if "unsafe" in op.__name__ else Tensor.split_with_sizes
    if not layout.cuts:
        return after_move(op, layout, 0, lambda x: cut(x, sizes, dim))
    layouts = []
    for out, edge in zip(outs, itertools.pairwise([0, *itertools.accumulate(sizes)]), strict=True):
        cuts = changed_on(layout.cuts, [dim], functools.partial(_taken, rows=range(*edge)))
        layouts.append(view_layout(layout, out, cuts))
    return View(layouts, cut, [part.local_shape[dim] for part in layouts], dim)


@planned(family, "unbind")
def _unbind(op: Op, layout: Layout, dim: int = 0) -> ViewPlan:
    outs = op(layout.meta(), dim)
    dim = wrap_dim(dim, len(layout.shape))
    if layout.cuts and not axes_on(layout, [dim]):
        cuts = [(own - (dim < own), split) for own, split in layout.cuts]
        return View([view_layout(layout, out, cuts) for out in outs], op, dim)
    ones = [1] * len(outs)
    return lambda x: tuple(row.squeeze(dim) for row in x.split_with_sizes(ones, dim))


@planned(family, "tensor_split hsplit vsplit dsplit")
def _tensor_split(op: Op, layout: Layout, *args: Any, dim: int = 0, **kwargs: Any) -> ViewPlan:
    parts, *rest = *args, *kwargs.values()
    ndim = len(layout.shape)
    if op is torch.tensor_split:
        dim = rest[0] if rest else dim
        outs = op(layout.meta(), parts, dim)
    else:
        dim = {torch.hsplit: min(ndim - 1, 1), torch.vsplit: 0, torch.dsplit: 2}[op]
        outs = op(layout.meta(), parts)
    dim = wrap_dim(dim, ndim)
    if isinstance(parts, int):
        parts = list(itertools.accumulate(out.shape[dim] for out in outs))[:-1]
    plans = [
        slice_plan(layout, _at(dim, slice(*edge))) for edge in itertools.pairwise([0, *parts, None])
    ]
    return lambda x: tuple(plan(x) for plan in plans)

"""Views of part of a tensor: basic indexing, `narrow`, `select`, `split` and their kin."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split
from shardplug.rules import View
from shardplug_ops._family import Family, Op
from shardplug_ops._shapes import wrap_dim
from shardplug_ops._viewing import Plan, after_move, guarded_move, planned, view_layout

family = Family()

# Integers, slices, None and Ellipsis.
Index = tuple[Any, ...]
ALL = slice(None)


def slice_plan(layout: Layout, index: Index) -> Plan:
    """The plan for `x[index]`, where `x` has this layout."""
    out = layout.meta()[index]
    if not layout.shape:
        return lambda x: x.view(out.shape)
    if layout.split is None or layout.dim is None:
        return after_move(Tensor.__getitem__, layout, 0, lambda x: x[index])
    items = _one_for_each_dim(index, len(layout.shape))
    at = [at for at, item in enumerate(items) if item is not None][layout.dim]
    item, split = items[at], layout.split
    if type(item) is int:
        # The row stays with its owner, so that writes reach it.
        row = item % split.length
        items[at] = slice(row, row + 1)
        return lambda x: x[tuple(items)].view(out.shape)
    rows = range(split.length)[item]
    taken = _take(split, rows, outermost=layout.shape[: layout.dim].numel() == 1)
    if taken is None:
        return _after_recut(layout, rows.step, index)
    items[at] = taken[1]
    dim = sum(type(item) is not int for item in items[:at])
    return View(view_layout(out, dim, taken[0]), Tensor.__getitem__, tuple(items))


def _one_for_each_dim(index: Index, ndim: int) -> list[Any]:
    rest = [ALL] * (ndim - sum(item is not None and item is not ... for item in index))
    at = index.index(...) if ... in index else len(index)
    return [*index[:at], *rest, *(item for item in index[at:] if item is not ...)]


def _take(split: Split, rows: range, outermost: bool) -> tuple[Split, slice] | None:
    """The Split of `rows` and this rank's slice for them, if they are a slice on every rank."""
    if rows.step == 1 or len(rows) <= 1:
        start, stop = rows.start, rows.start + len(rows)
        local = slice(split.local_position(start), split.local_position(stop))
        return Split(split.runs(start, stop), split.group), local
    runs, passed = [], [0] * split.group.size
    held = [range(0)] * split.group.size
    for start, stop, owner in split:
        inside = rows[len(range(rows.start, start, rows.step)) :]
        inside = inside[: len(range(inside.start, stop, rows.step))]
        runs.append((len(inside), owner))
        first, before = inside.start - start + passed[owner], held[owner]
        passed[owner] += stop - start
        if inside and before and first != before[-1] + rows.step:
            return None
        if inside:
            last = first + (len(inside) - 1) * rows.step
            held[owner] = range(before.start if before else first, last + 1, rows.step)
    # Dense strides that let this dim fold into an outer one must do so on each rank as well.
    folds = not outermost and len(rows) * rows.step == split.length
    if folds and any(len(own) * rows.step != n for own, n in zip(held, split.sizes, strict=True)):
        return None
    mine = held[split.group.rank]
    return Split(runs, split.group), slice(mine.start, mine.stop, rows.step)


def _after_recut(layout: Layout, step: int, index: Index) -> Plan:
    """Move to one run a rank, cut at multiples of the step."""
    assert layout.split and layout.dim is not None
    whole, rest = divmod(layout.split.length, step)
    runs = [(size * step, owner) for size, owner in Split.even(whole, layout.group).runs()]
    split = Split([*runs, (rest, runs[-1][1])], layout.group)
    target = Layout(layout.shape, layout.dim, split)
    return lambda x: guarded_move(x, target, "a slice with a step")[index]


def _at(dim: int, item: Any) -> Index:
    return (*[ALL] * dim, item)


@planned(family, "narrow")
def _narrow(op: Op, layout: Layout, dim: int, start: int, length: int) -> Plan:
    op(layout.meta(), dim, start, length)  # checks the arguments
    start += layout.shape[dim] * (start < 0)
    return slice_plan(layout, _at(wrap_dim(dim, len(layout.shape)), slice(start, start + length)))


@planned(family, "select")
def _select(op: Op, layout: Layout, dim: int, index: int) -> Plan:
    op(layout.meta(), dim, index)  # checks the arguments
    return slice_plan(layout, _at(wrap_dim(dim, len(layout.shape)), int(index)))


@planned(family, "split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")
def _split(op: Op, layout: Layout, *args: Any, dim: int = 0, **kwargs: Any) -> Plan:
    if len(args) == 2:
        args, dim = args[:1], args[-1]
    # `Tensor.split` and `torch.split` name their size differently.
    outs = op(layout.meta(), *args, *kwargs.values(), dim)
    dim = wrap_dim(dim, len(layout.shape))
    sizes = [out.shape[dim] for out in outs]
    split = layout.split
    # The unsafe forms give aliases that autograd does not take for views.
    cut: Op = Tensor.unsafe_split_with_sizes if "unsafe" in op.__name__ else Tensor.split_with_sizes
    if split is None or layout.dim is None:
        return after_move(op, layout, 0, lambda x: cut(x, sizes, dim))
    splits = [split] * len(outs)
    if dim == layout.dim:
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        splits = [Split(split.runs(*edge), layout.group) for edge in edges]
        sizes = [part.local_size for part in splits]
    layouts = [view_layout(out, layout.dim, part) for out, part in zip(outs, splits, strict=True)]
    return View(layouts, cut, sizes, dim)


@planned(family, "unbind")
def _unbind(op: Op, layout: Layout, dim: int = 0) -> Plan:
    outs = op(layout.meta(), dim)
    dim = wrap_dim(dim, len(layout.shape))
    if layout.split and layout.dim is not None and dim != layout.dim:
        kept = layout.dim - (dim < layout.dim)
        return View([view_layout(out, kept, layout.split) for out in outs], op, dim)
    ones = [1] * len(outs)
    return lambda x: tuple(row.squeeze(dim) for row in x.split_with_sizes(ones, dim))


@planned(family, "tensor_split hsplit vsplit dsplit")
def _tensor_split(op: Op, layout: Layout, *args: Any, dim: int = 0, **kwargs: Any) -> Plan:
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

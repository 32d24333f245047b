"""Reads and writes at an index along one dim. Where that dim is split, its owners do the work."""

import functools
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
    replicated,
    rules,
    to_local,
)
from shardplug.rules import Dims
from shardplug_ops._checks import check_index, check_range
from shardplug_ops._family import Family, Op, is_in_place, written_back
from shardplug_ops._labels import apart_from, each_element
from shardplug_ops._local import from_owners, never_empty, with_extra_slice, write_held
from shardplug_ops._shapes import axes_on, local_and_layout, own_part, wrap_dim

family = Family()


def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.ndim else 1


def _cropped(x: Tensor, index: Tensor, keep: int | None = None) -> Tensor:
    """The part of `x` that `index` reaches, which may be less than all of it."""
    if x.ndim != index.ndim or any(d != keep and x.shape[d] < n for d, n in enumerate(index.shape)):
        raise RuntimeError(
            f"an index of shape {list(index.shape)} does not fit in the shape {list(x.shape)}"
        )
    for dim, size in enumerate(index.shape):
        if dim != keep and size < x.shape[dim]:
            x = x.narrow(dim, 0, size)
    return x


@rules.cached
def _operand_layout(layout: Layout, dim: int, shape: tuple[int, ...]) -> Layout | None:
    """The layout of an operand that is whole along `dim`, and is cut as `layout` on the others.

    Those may be shorter in `shape`, which then lines up with their start.
    """
    cuts = [
        (d, Split(split.runs(0, shape[d]), split.group)) for d, split in layout.cuts if d != dim
    ]
    return Layout.from_cuts(shape, cuts)


def _dims(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Dims:
    """Label the operands so that they split with the input. An `index_add` index has one dim."""
    labels = apart_from(input, [dim])
    alike = [x for x in rules.tensors_in((input, index, args, kwargs)) if x.ndim == input.ndim]
    if index.ndim == input.ndim:
        labels = [
            None if any(x.shape[d] != n for x in alike) else labels[d]
            for d, n in enumerate(input.shape)
        ]
    return Dims(dict.fromkeys(alike, labels), labels)


@functools.cache
def _locally(op: Op) -> Op:
    return rules.lift(op, _dims)


def pick(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`gather`, for an index that has been checked."""
    if not (input.ndim and index.ndim and index.numel()):
        return _locally(torch.gather)(input, dim, index)
    input = _cropped(input, index, dim)
    if not (owners := axes_on(layout_of(input), [dim])):
        return _locally(torch.gather)(input, dim, index)
    local, layout = local_and_layout(input)
    target = _operand_layout(layout, dim, index.shape)
    held, position = own_part(layout, dim).locate(to_local(index, target))
    return from_owners(never_empty(local, dim).gather(dim, position), held, owners, target)


@family.serves("gather")
def _gather(op: Op, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if sparse_grad:
        return NotImplemented
    dim = wrap_dim(dim, input.ndim)
    check_index(index, dim, _size(input, dim), groups_of(input, index), RuntimeError)
    return pick(input, dim, index)


@family.serves("take_along_dim")
def _take_along_dim(op: Op, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.ndim != indices.ndim or not input.ndim:
        return NotImplemented
    dim = wrap_dim(dim, input.ndim)
    size = input.shape[dim]
    check_index(indices, dim, size, groups_of(input, indices), RuntimeError, negative=True)
    pairs = enumerate(zip(input.shape, indices.shape, strict=True))
    shape = [-1 if d == dim else torch.broadcast_shapes((m,), (n,))[0] for d, (m, n) in pairs]
    return pick(input.expand(shape), dim, (indices % max(size, 1)).expand(shape))


@family.serves("put[_]")
def _put(op: Op, input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    write = torch.index_add if accumulate else torch.index_copy
    check_index(index, 0, input.numel(), groups_of(input, index, source), IndexError, negative=True)
    result = write(input.flatten(), 0, index.flatten() % max(input.numel(), 1), source.flatten())
    result = result.reshape(input.shape)
    return input.copy_(result) if is_in_place(op) else result.clone()


@family.serves("scatter[_] scatter_add[_] scatter_reduce[_]")
def _scatter(op: Op, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    check_index(index, dim, _size(input, dim), groups_of(input, index, args, kwargs), RuntimeError)
    if not (input.ndim and index.ndim and index.numel()):
        return _locally(op)(input, dim, index, *args, **kwargs)
    args, kwargs = rules.map_tensors(lambda x: _cropped(x, index) if x.ndim else x, (args, kwargs))
    _cropped(input.new_empty(()).expand(input.shape), index, dim)  # checks that the index fits
    if not (owners := axes_on(layout_of(input), [dim])):
        return _locally(op)(input, dim, index, *args, **kwargs)
    local, layout = local_and_layout(input)
    size, target = local.shape[dim], _operand_layout(layout, dim, index.shape)
    held, position = own_part(layout, dim).locate(to_local(index, target))

    def mine(src: Tensor) -> Tensor:
        if not src.ndim:
            return replicated(src, layout.groups)
        # The extra slice must stay finite, or its zero gradient would turn into NaN.
        return to_local(src, target, sum_gradient_over=owners).masked_fill(~held, 1)

    args, kwargs = rules.map_tensors(mine, (args, kwargs))
    # The places that other ranks own go to an extra slice, which is then dropped.
    position = position.masked_fill(~held, size)
    local = op(with_extra_slice(local, dim), dim, position, *args, **kwargs)
    result = from_layout(local.narrow(dim, 0, size).clone(), layout)
    return written_back(op, input, result)


@family.serves("index_add[_] index_copy[_] index_fill[_] index_reduce[_]")
def _index_write(op: Op, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    dim, fills = wrap_dim(dim, input.ndim), op.__name__.startswith("index_fill")
    size = _size(input, dim)
    if index.ndim > 1:
        raise IndexError(f"{op.__name__}(): the index must be a vector, not {list(index.shape)}")
    check_index(index, dim, size, groups_of(input, index, args, kwargs), IndexError, negative=fills)
    index = full_tensor(index)
    if not (owners := axes_on(layout_of(input), [dim])):
        return _locally(op)(input, dim, index, *args, **kwargs)
    local, layout = local_and_layout(input)
    held, position = own_part(layout, dim).locate(index.flatten() % max(size, 1))

    def mine(source: Tensor) -> Tensor:
        if fills:
            return replicated(source, layout.groups)
        source = torch.atleast_1d(source)
        shape = [index.numel() if d == dim else n for d, n in enumerate(input.shape)]
        if list(source.shape) != shape:
            raise RuntimeError(
                f"{op.__name__}(): there are {index.numel()} indices, so the source must have the "
                f"shape {shape}, not {list(source.shape)}"
            )
        return to_local(
            source, _operand_layout(layout, dim, source.shape), sum_gradient_over=owners
        )

    def write(target: Tensor, positions: list[Tensor], chosen: Op) -> None:
        rest, named = sources if fills else rules.map_tensors(chosen, sources)
        if "reduce" in op.__name__:  # it saves its operand and its result for backward
            target.copy_(target.clone().index_reduce(dim, positions[0], *rest, **named))
        else:
            getattr(target, f"{op.__name__.rstrip('_')}_")(dim, *positions, *rest, **named)

    sources = rules.map_tensors(mine, (args, kwargs))
    local = local if is_in_place(op) else local.clone()
    write_held(write, local, {dim: position}, held, dim)
    return input if is_in_place(op) else from_layout(local, layout)


@family.serves("diagonal_scatter select_scatter slice_scatter")
def _scatter_to_view(op: Op, input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    views: dict[str, Op] = {"diagonal_scatter": torch.diagonal, "select_scatter": torch.select}
    result = input.clone()
    part = views.get(op.__name__, _sliced)(result, *args, **kwargs)
    if part.shape != src.shape:
        raise RuntimeError(
            f"src must have the size of the slice that it fills: src size = {list(src.shape)}, "
            f"slice size = {list(part.shape)}"
        )
    part.copy_(src)
    return result


def _sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * wrap_dim(dim, x.ndim), slice(start, end, step))]


_one_hot_locally = rules.lift(F.one_hot, each_element)


@family.serves("F.one_hot")
def _one_hot(op: Op, input: Tensor, num_classes: int = -1) -> Any:
    if not input.numel():
        return NotImplemented
    num_classes = int(input.max()) + 1 if num_classes == -1 else num_classes
    message = f"Class values must be from 0 to {num_classes - 1}, but one is {{}}"
    check_range("one_hot", input, 0, num_classes - 1, groups_of(input), RuntimeError, message)
    return _one_hot_locally(input, num_classes)


def _counts(input: Tensor, weights: Tensor | None, length: int) -> Tensor:
    if weights is None:
        return input.bincount(minlength=length)
    # With no elements, torch would return integers.
    return F.pad(input, [0, 1]).bincount(F.pad(weights, [0, 1]), length)


def _counts_dims(input: Tensor, weights: Tensor | None, length: int) -> Dims:
    return Dims({x: [0] for x in rules.tensors_in((input, weights))}, summed=[0])


_count_locally = rules.lift(_counts, _counts_dims)


@family.serves("bincount")
def _bincount(op: Op, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if input.ndim != 1 or not input.numel() or minlength < 0 or int(input.min()) < 0:
        return NotImplemented
    return _count_locally(input, weights, max(int(input.max()) + 1, minlength))

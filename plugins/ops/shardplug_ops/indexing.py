"""Reading and writing by index: `x[...]`, `index_select`, `take` and `index_put`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplug import (
    Layout,
    ShardedTensor,
    full_tensor,
    groups_of,
    layout_of,
    replicated,
    rules,
    to_local,
    unshard,
)
from shardplug_ops._checks import check_index
from shardplug_ops._family import Family, Op
from shardplug_ops._local import from_owners, never_empty, write_held
from shardplug_ops._shapes import (
    Cut,
    axes_on,
    leading_cuts,
    own_part,
    sharded_layout,
    split_once,
    wrap_dim,
)
from shardplug_ops._viewing import ViewPlan
from shardplug_ops.slicing import ALL, Index, slice_plan

family = Family()

# The index tensor for each dim that has one.
Indices = dict[int, Tensor]
_MASKS = (torch.bool, torch.uint8)


def _plan_getitem(input: Tensor, index: Any) -> ViewPlan:
    """An index of only Python integers, slices, None and Ellipsis gives a view."""
    items = index if type(index) is tuple else (index,)
    parts = (p for i in items for p in ((i.start, i.stop, i.step) if type(i) is slice else (i,)))
    if (layout := layout_of(input)) and all(p is None or p is ... or type(p) is int for p in parts):
        return slice_plan(layout, items)
    return lambda x: _getitem(x, index)


family.rule(rules.view, "Tensor.__getitem__", _plan_getitem, mesh=True)


def _getitem(input: Tensor, index: Any) -> Any:
    if (parts := _parse(input, index)) is None:
        return NotImplemented
    view, indices = parts
    if len(indices) == 1:
        ((dim, mask),) = indices.items()
        if mask.dtype is torch.bool and axes_on(layout_of(view), range(dim, dim + mask.ndim)):
            return _read_masked(view, dim, mask)
    return _read(view, _unmasked(view, indices)) if indices else view


def _read_masked(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    """A mask keeps the order of what it selects, so each row can stay with its owner."""
    _check_mask(x, dim, mask)
    counts = full_tensor(mask).flatten().to(x.device, torch.int64)
    check_index(counts, dim, 2, groups_of(x, mask), IndexError)  # it must not differ by rank
    return x.flatten(dim, dim + mask.ndim - 1).repeat_interleave(counts, dim)


@family.serves("Tensor.__setitem__", dims="moves")
def _setitem(op: Op, input: Tensor, index: Any, value: Any) -> Any:
    if type(index) is tuple and len(index) == input.ndim and all(type(i) is int for i in index):
        index = (*index, None)  # a 0-dim view has only one axis, so it would gather the others
    if (parts := _parse(input, index)) is None or isinstance(value, list | tuple | np.ndarray):
        return NotImplemented
    view, indices = parts
    if not isinstance(value, Tensor):
        # `masked_fill_` reads its value on the host, and would wait for one that is on a device.
        fills = [mask.dtype for mask in indices.values()] == [torch.bool]
        value = torch.full((), value, dtype=input.dtype, device="cpu" if fills else input.device)
    if indices:
        # By dispatch, so that a view which is a guarded copy passes the write on.
        listed: list[Tensor | None] = []
        for dim, tensor in indices.items():
            listed += [None] * (dim - sum(map(_width, listed))) + [tensor]
        torch.ops.aten.index_put_(view, listed, value)
    else:
        view.copy_(_without_leading_ones(_on_device(value, view.device), view.ndim))
    return None


@family.serves("index_put[_] aten.index_put_")
def _index_put(
    op: Op, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if any(index is not None and not _width(index) for index in indices):
        return NotImplemented
    if op is torch.index_put:
        input = input.clone()
    *dims, end = itertools.accumulate(map(_width, indices), initial=0)
    if end > input.ndim:
        raise IndexError(f"too many indices for a tensor of dimension {input.ndim}")
    given = {dim: index for dim, index in zip(dims, indices, strict=True) if index is not None}
    _write(input, given, values, accumulate)
    return input


@family.serves("index_select", dims="moves")
def _index_select(op: Op, input: Tensor, dim: int, index: Tensor) -> Any:
    if not input.ndim:
        return op(full_tensor(input), dim, full_tensor(index))
    if index.ndim > 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return _read(input, {wrap_dim(dim, input.ndim): index.reshape(-1)}, select=True)


@family.serves("take")
def _take(op: Op, input: Tensor, index: Tensor) -> Tensor:
    found = _read(input.reshape(-1), {0: index})
    return found if index.ndim else found.clone()  # indexing by one number gives a view


def _parse(x: Tensor, index: Any) -> tuple[Tensor, Indices] | None:
    """The view that an index's basic items give, and its tensors by dim of that view."""
    items: list[Any] = []
    advanced = False
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            parts = item.start, item.stop, item.step
            item = slice(*[n if n is None else operator.index(n) for n in parts])
        elif not (item is None or item is ... or type(item) is int):
            if isinstance(item, np.ndarray) and not item.ndim:
                item = item.item()
            if isinstance(item, list | tuple | range | np.ndarray):
                if item is index and any(not np.isscalar(part) for part in item):
                    return None  # torch may read such a list as a tuple
                item = torch.as_tensor(item, dtype=None if len(item) else torch.int64)
            if isinstance(item, Tensor) and item.ndim:
                advanced = True
            elif isinstance(item, bool | np.bool_) or getattr(item, "dtype", None) in _MASKS:
                return None
            else:
                item = operator.index(item)
        items.append(item)
    basic, indices = _separate(items, x.ndim) if advanced else (tuple(items), {})
    if advanced and all(item == ALL for item in basic):
        return x, indices
    return x[basic], indices


def _width(index: Any) -> int:
    """How many dims an index covers: a mask may cover several."""
    return index.ndim if isinstance(index, Tensor) and index.dtype in _MASKS else 1


def _separate(items: list[Any], ndim: int) -> tuple[Index, Indices]:
    """The items with whole slices in place of tensors, and the tensors by dim of that view."""
    spare = ndim - sum(_width(item) for item in items if item is not None and item is not ...)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of dimension {ndim}")
    basic: list[Any] = []
    indices = {}
    for item in items:
        if isinstance(item, Tensor):
            indices[sum(type(before) is not int for before in basic)] = item
            basic += [ALL] * _width(item)
        else:
            basic += [ALL] * spare if item is ... else [item]
    return tuple(basic), indices


def _unmasked(x: Tensor, indices: Indices) -> Indices:
    """With each mask as the positions that it selects, whose number every rank must know."""
    result: Indices = {}
    for dim, index in indices.items():
        if index.dtype in _MASKS:
            _check_mask(x, dim, index)
            result.update(enumerate(full_tensor(index).nonzero(as_tuple=True), dim))
        elif index.dtype in (torch.int32, torch.int64):
            result[dim] = index
        else:
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    return {dim: index.to(x.device) for dim, index in result.items()}


def _check_mask(x: Tensor, dim: int, mask: Tensor) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)} from dim {dim}"
        )


def _check(x: Tensor, indices: Indices, negative: bool = True) -> None:
    try:
        if len(shapes := {index.shape for index in indices.values()}) > 1:
            torch.broadcast_shapes(*shapes)
    except RuntimeError as error:
        raise IndexError(f"indexing tensors could not be broadcast together: {error}") from None
    axes = groups_of(x, indices)
    for dim, index in indices.items():
        check_index(index, dim, x.shape[dim], axes, IndexError, negative)


def _front(dims: tuple[int, ...]) -> int:
    """Where the result has the index tensors' dims: in place if they are neighbours."""
    return dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


def _key(dims: tuple[int, ...], tensors: Any, gap: slice | None = slice(None)) -> tuple[Any, ...]:
    """The index that has each tensor at its dim, and `gap` at the dims between them."""
    by_dim = dict(zip(dims, tensors, strict=True))
    return tuple(by_dim.get(dim, gap) for dim in range(dims[-1] + 1))


def _read_dims(x: Tensor, dims: tuple[int, ...], tensors: Any, select: bool) -> rules.Dims:
    batch, labels = rules.broadcast(*(index.shape for index in tensors))
    own = [None if dim in dims else dim for dim in range(x.ndim)]
    output: list[Any] = [dim for dim in own if dim is not None]
    output[_front(dims) : _front(dims)] = batch
    return rules.Dims({x: own, **dict(zip(tensors, labels, strict=True))}, output)


def _local_read(x: Tensor, dims: tuple[int, ...], tensors: Any, select: bool) -> Tensor:
    # In half precision, the gradient of `index_select` rounds less than that of indexing.
    return x.index_select(dims[0], tensors[0]) if select else x[_key(dims, tensors)]


_read_beside_split = rules.lift(_local_read, _read_dims)


def _read(x: Tensor, indices: Indices, select: bool = False) -> Tensor:
    """Index as `x[...]` does or, with `select`, as `index_select` does."""
    dims, tensors = tuple(indices), list(indices.values())
    if not any(map(layout_of, (x, *tensors))):
        return _local_read(x, dims, tensors, select)
    _check(x, indices, negative=not select)
    x = split_once(x) if isinstance(x, ShardedTensor) else x
    if not (owners := axes_on(layout_of(x), dims)):
        return _read_beside_split(x, dims, tensors, select)
    # Each rank reads the rows that it has, so only the result travels.
    layout, front = sharded_layout(x), _front(dims)
    tensors = list(torch.broadcast_tensors(*(unshard(index, *layout.groups) for index in tensors)))
    batch = Layout.from_cuts(tensors[0].shape, leading_cuts(tensors))
    result = _result_layout(layout, dims, tensors[0].shape, batch.cuts if batch else ())
    held, tensors = _located(layout, dims, [to_local(index, batch) for index in tensors])
    local = to_local(x, layout, sum_gradient_over=batch.groups if batch else ())
    for dim in dims:
        local = never_empty(local, dim)
    values = _local_read(local, dims, tensors, select)
    after = values.ndim - front - held.ndim
    return from_owners(values, held.reshape(held.shape + (1,) * after), owners, result)


def _result_shape(shape: Sequence[int], dims: tuple[int, ...], batch: Sequence[int]) -> list[int]:
    """The shape that index tensors of the shape `batch` select."""
    result = [size for dim, size in enumerate(shape) if dim not in dims]
    result[_front(dims) : _front(dims)] = batch
    return result


@rules.cached
def _result_layout(
    layout: Layout, dims: tuple[int, ...], batch: Sequence[int], batch_cuts: Sequence[Cut] = ()
) -> Layout | None:
    """How the selection is cut: as the tensor on the dims that it keeps, and as the indices."""
    cuts = [(_front(dims) + dim, split) for dim, split in batch_cuts]
    for dim, split in layout.cuts:
        if dim not in dims:
            kept = sum(before not in dims for before in range(dim))
            cuts.append((kept + len(batch) * (kept >= _front(dims)), split))
    return Layout.from_cuts(_result_shape(layout.shape, dims, batch), cuts)


def _located(
    layout: Layout, dims: tuple[int, ...], tensors: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Which of the indexed places this rank holds, and the indices into its local tensor."""
    masks, tensors = [], list(tensors)
    for at, dim in enumerate(dims):
        if axes_on(layout, [dim]):
            held, tensors[at] = own_part(layout, dim).locate(
                tensors[at] % max(layout.shape[dim], 1)
            )
            masks.append(held)
    return functools.reduce(operator.and_, masks), tensors


def _write(x: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> None:
    (first, index), *others = indices.items()
    if not others and index.dtype is torch.bool and value.numel() == 1 and not accumulate:
        _check_mask(x, first, index)
        mask = index.reshape(index.shape + (1,) * (x.ndim - first - index.ndim))
        mask, value = mask.to(x.device), full_tensor(value).reshape(())
        if rules.is_readable(value):
            x.masked_fill_(mask, value)
        else:
            x.copy_(torch.where(mask, value.to(x.dtype), x))
        return
    indices, value = _unmasked(x, indices), _on_device(value, x.device)
    dims, layout = tuple(indices), layout_of(x)
    if layout is None:
        tensors = [full_tensor(index) for index in indices.values()]
        _put(x, dims, tensors, full_tensor(value), accumulate)
        return
    if not layout.cuts:
        moved = split_once(x)
        _write(moved, indices, value, accumulate)
        x.copy_(moved)
        return
    _check(x, indices)
    tensors = list(torch.broadcast_tensors(*map(full_tensor, indices.values())))
    shape = _result_shape(x.shape, dims, tensors[0].shape)
    value = _without_leading_ones(value, len(shape))
    expanded = value.expand(shape)  # raises if it does not fit, before anything is sent
    owners = axes_on(layout, dims)
    if target := _result_layout(layout, dims, tensors[0].shape):
        mine = to_local(expanded, target, sum_gradient_over=owners)
    else:
        mine = replicated(value, tuple(owners)).expand(shape)
    if not owners:
        _put(to_local(x, layout), dims, tensors, mine, accumulate)
        return
    held, tensors = _located(layout, dims, tensors)

    def write(target: Tensor, positions: list[Tensor], chosen: Op) -> None:
        _put(target, dims, positions, chosen(mine), accumulate)

    write_held(
        write, to_local(x, layout), dict(zip(dims, tensors, strict=True)), held, _front(dims)
    )


def _put(x: Tensor, dims: tuple[int, ...], tensors: Any, value: Tensor, accumulate: bool) -> None:
    torch.ops.aten.index_put_(x, _key(dims, tensors, gap=None), value, accumulate)


def _on_device(value: Tensor, device: torch.device) -> Tensor:
    """A host's 0-dim tensor may be written to any device. To fill one there takes no copy."""
    if value.ndim or not value.is_cpu or value.device == device:
        return value
    return torch.empty((), dtype=value.dtype, device=device).fill_(full_tensor(value))


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    extra = value.ndim - ndim
    if extra > 0 and value.shape[:extra].numel() == 1:
        return value.reshape(value.shape[extra:])
    return value

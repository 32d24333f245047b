"""Ops that reorder, pad or blank elements by their position.

Most need no communication even along the split dim: they change who owns which run instead.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from shardplug import Layout, ShardedTensor, Split, rules
from shardplug.rules import Dims
from shardplug_ops._family import Family, Op, written_back
from shardplug_ops._labels import apart_from, if_channels_last
from shardplug_ops._local import unviewed
from shardplug_ops._shapes import (
    Cut,
    changed_on,
    local_and_layout,
    own_part,
    sharded_layout,
    splits_on,
    with_cuts,
    wrap_dim,
    wrap_dims,
)

family = Family()


def _listed(value: Any) -> list[int]:
    return [operator.index(item) for item in (value if isinstance(value, Sequence) else [value])]


@family.serves("flip", dims="moves")
def _flip(op: Op, input: Tensor, dims: Any) -> Tensor:
    dims = _listed(dims) and wrap_dims(dims, input.ndim)
    if not dims:
        return input.clone()
    local, layout = local_and_layout(input)
    cuts = changed_on(layout.cuts, dims, lambda split: Split(reversed(split.runs()), split.group))
    return with_cuts(local.flip(dims), layout, cuts, sharded_layout(input).fresh.strides)


@family.serves("flipud fliplr", dims="moves")
def _flip_one(op: Op, input: Tensor) -> Tensor:
    dim = int(op.__name__ == "fliplr")
    if input.ndim <= dim:
        raise RuntimeError(f"Input must be >= {dim + 1}-d.")
    return input.flip(dim)


@family.serves("rot90", dims="moves")
def _rot90(op: Op, input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    op(input.new_empty([0] * input.ndim), k, dims)  # torch checks the dims
    first, second = dims
    turned = input.flip([[], [second], [first, second], [first]][k % 4])
    return unviewed(turned.transpose(first, second)) if k % 2 else turned


@family.serves("roll", dims="moves")
def _roll(op: Op, input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = _listed(shifts), _listed(dims)
    if len(shifts) != max(len(dims), 1):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {shifts}, dims: {dims}")
    dims = [wrap_dim(d, input.ndim) for d in dims]
    if input.numel() <= 1:
        return input.clone()
    if not dims:
        return input.flatten().roll(shifts, 0).reshape(input.shape).clone()
    local, layout = local_and_layout(input)
    # The position on each dim that comes first afterwards.
    starts = dict.fromkeys(dims, 0)
    for dim, shift in zip(dims, shifts, strict=True):
        starts[dim] = (starts[dim] - shift) % input.shape[dim]
    cuts = [(dim, _rolled(split, starts.get(dim, 0))) for dim, split in layout.cuts]
    shifts = [-own_part(layout, dim).local_position(start) for dim, start in starts.items()]
    return with_cuts(local.roll(shifts, list(starts)), layout, cuts)


def _rolled(split: Split, start: int) -> Split:
    return Split([*split.runs(start), *split.runs(0, start)], split.group)


def _pad_dims(input: Tensor, pad: Sequence[int], mode: str, *args: Any) -> Dims:
    padded = [input.ndim - 1 - at // 2 for at, width in enumerate(pad) if width]
    labels = apart_from(input, padded)
    keeps = mode != "circular" and len(pad) == 2 * input.ndim - 4
    return Dims({input: labels}, labels, like=if_channels_last(input) if keeps else None, pad=True)


def _padded_dims(op: Op, input: Tensor, pad: Any, *args: Any, **kwargs: Any) -> Dims:
    return _pad_dims(input, _listed(pad), "constant")


_pad_by_copying = rules.lift(F.pad, _pad_dims)


@family.serves("F.pad", dims=_padded_dims)
def _pad(op: Op, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant":
        return torch.constant_pad_nd(input, pad, 0 if value is None else value)
    return _pad_by_copying(input, _listed(pad), mode, value)


@family.serves("constant_pad_nd", dims=_padded_dims)
def _pad_with_constant(op: Op, input: Tensor, pad: Any, value: Any = 0) -> Any:
    if not isinstance(input, ShardedTensor) or isinstance(value, ShardedTensor):
        return NotImplemented
    pad = _listed(pad)
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad must have two widths for each of at most {input.ndim} dims: {pad}")
    if not pad:
        return input.clone()
    local, layout = local_and_layout(input)
    cuts, kept, widths = _padding(layout, tuple(pad))
    out = with_cuts(torch.constant_pad_nd(local[kept], widths, value), layout, cuts)
    if layout.is_contiguous:
        return out
    return out.contiguous(memory_format=suggest_memory_format(layout.meta()))


@rules.cached
def _padding(
    layout: Layout, pad: tuple[int, ...]
) -> tuple[list[Cut], tuple[slice, ...], list[int]]:
    """The result's cuts, what this rank keeps of its part, and the widths to pad that by."""
    ndim = len(layout.shape)
    cuts, kept, widths = [], [slice(None)] * ndim, [*pad, *[0] * (2 * ndim - len(pad))]
    for dim in dict.fromkeys(dim for dim, _ in layout.cuts):
        at, size = 2 * (ndim - 1 - dim), layout.shape[dim]
        before, after = widths[at : at + 2]
        start, stop = max(-before, 0), size - max(-after, 0)
        if start > stop:
            raise RuntimeError(f"cannot crop {-before} and {-after} from a dim of size {size}")
        mine = [max(before, 0), max(after, 0)]
        for split in splits_on(layout, dim):
            # The owners of the two ends take the padding.
            runs, group = split.runs(start, stop) or [(0, 0)], split.group
            ends = (max(before, 0), runs[0][1]), (max(after, 0), runs[-1][1])
            mine = [n * (owner == group.rank) for n, (_, owner) in zip(mine, ends, strict=True)]
            cuts.append((dim, Split([ends[0], *runs, ends[1]], group)))
        widths[at : at + 2] = mine
        kept[dim] = slice(*map(own_part(layout, dim).local_position, (start, stop)))
    return cuts, tuple(kept), widths


@family.serves("tril[_] triu[_]", dims="alike")
def _triangle(op: Op, input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(f"{op.__name__}: input tensor must have at least 2 dimensions")
    local, layout = local_and_layout(input)
    rows, columns = (layout.positions(dim, local.device) for dim in (-2, -1))
    edge = rows[:, None] + diagonal
    blank = columns > edge if op.__name__.startswith("tril") else columns < edge
    return written_back(op, input, with_cuts(local.masked_fill(blank, 0), layout))


@family.serves("diag_embed")
def _diag_embed(op: Op, input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    dims = wrap_dim(dim1, input.ndim + 1), wrap_dim(dim2, input.ndim + 1)
    if not input.ndim or dims[0] == dims[1]:
        return NotImplemented
    local, layout = local_and_layout(input)
    if splits_on(layout, input.ndim - 1):
        columns = torch.arange(input.shape[-1], device=local.device)
        blank = layout.positions(-1, local.device)[:, None] != columns
        square = local.unsqueeze(-1).masked_fill(blank, 0)
    else:
        square = local.diag_embed()
    above, below = max(offset, 0), max(-offset, 0)
    padded = F.pad(with_cuts(square, layout), [above, below, below, above])
    return unviewed(padded.movedim((-2, -1), dims).contiguous())


@family.serves("diag")
def _diag(op: Op, input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    return input.diag_embed(diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@family.serves("diagflat")
def _diagflat(op: Op, input: Tensor, offset: int = 0) -> Tensor:
    return input.flatten().diag_embed(offset)


@family.serves("block_diag")
def _block_diag(op: Op, *tensors: Tensor) -> Any:
    if any(x.ndim > 2 for x in tensors):
        return NotImplemented
    blocks = [x if x.ndim == 2 else x.reshape(1, x.numel()) for x in tensors]
    widths = [x.shape[1] for x in blocks]
    return torch.cat(
        [F.pad(x, [sum(widths[:i]), sum(widths[i + 1 :])]) for i, x in enumerate(blocks)]
    )

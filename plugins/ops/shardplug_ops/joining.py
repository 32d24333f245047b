"""`cat` and its kin, and repeats. Along the split dim they only lengthen the list of runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import ShardedTensor, Split, full_tensor, layout_of, rules, to_local
from shardplug_ops._family import Family, Op
from shardplug_ops._local import cat_local, pack, unpack, unviewed, viewed
from shardplug_ops._shapes import MAX_RUNS, even_layout, first_layout, moved_to, wrap_dim

family = Family()


def _is_skipped(x: Tensor) -> bool:
    """`cat` ignores a tensor of shape (0,), whatever the shape of the others."""
    return x.shape == (0,)


def _cat_along_split(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    first = first_layout(tensors)
    if first.dim is None or wrap_dim(dim, len(first.shape)) != first.dim:
        return NotImplemented
    dim, shape = first.dim, list(first.shape)
    runs, parts = [], []
    for x in tensors:
        if _is_skipped(x):
            parts.append(full_tensor(x))
            continue
        shape[dim] = x.shape[dim] if x.ndim == len(shape) else -1
        if list(x.shape) != shape:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}, but got "
                f"{list(first.shape)} and {list(x.shape)}"
            )
        layout = layout_of(x)
        if layout is None or layout.dim != dim:
            layout = even_layout(shape, dim, first.group)
        assert layout.split
        runs += layout.split.runs()
        parts.append(to_local(x, layout))
    split = Split(runs, first.group)
    joined = pack(cat_local(parts, dim), dim, split)
    # A loop that appends to a tensor would otherwise take ever longer for each turn.
    if len(split.owners) > max(MAX_RUNS, 4 * first.group.size):
        return moved_to(joined, even_layout(joined.shape, dim, first.group))
    return joined


@family.describes("cat concat concatenate", otherwise=_cat_along_split)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> rules.Dims | None:
    joined = [x for x in tensors if not _is_skipped(x)]
    if not joined or any(x.ndim != joined[0].ndim or not x.ndim for x in joined):
        return rules.Dims({})
    ndim = joined[0].ndim
    first = first_layout(tensors)
    if first.dim == wrap_dim(dim, ndim) and len(first.shape) == ndim and first.shape[dim]:
        return None
    labels = [None if d == wrap_dim(dim, ndim) else d for d in range(ndim)]
    return rules.Dims(dict.fromkeys(joined, labels), labels)


@family.serves("stack")
def _stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if any(x.shape != tensors[0].shape for x in tensors):
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        raise RuntimeError(f"stack expects each tensor to be equal size, but got {shapes}")
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@family.serves("hstack")
def _hstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    parts = [torch.atleast_1d(x) for x in tensors]
    return torch.cat(parts, min(parts[0].ndim - 1, 1))


@family.serves("vstack row_stack")
def _vstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_2d(x) for x in tensors])


@family.serves("dstack")
def _dstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_3d(x) for x in tensors], 2)


@family.serves("column_stack")
def _column_stack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


@family.serves("repeat")
def _repeat(op: Op, input: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
    if repeats is None:
        repeats = sizes[0] if isinstance(sizes[0], Sequence) else sizes
    if not input.ndim:
        return full_tensor(input).repeat(repeats)
    local, dim, split = unpack(input)
    local = local.repeat(repeats)
    dim += local.ndim - input.ndim
    return pack(local, dim, Split(split.runs() * int(repeats[dim]), split.group))


@family.serves("tile")
def _tile(op: Op, input: Tensor, dims: Sequence[int]) -> Tensor:
    return input.repeat((1,) * (input.ndim - len(dims)) + tuple(dims))


@family.serves("repeat_interleave")
def _repeat_interleave(
    op: Op, input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    if isinstance(repeats, Tensor):
        repeats = full_tensor(repeats)
    if not isinstance(input, ShardedTensor) or not input.ndim:
        return op(full_tensor(input), repeats, dim, output_size=output_size)
    if dim is None:
        input, dim = input.flatten(), 0
    dim = wrap_dim(dim, input.ndim)
    local, split_dim, split = unpack(input)
    finish = unviewed if isinstance(repeats, Tensor) else viewed
    if dim != split_dim:
        return finish(pack(op(local, repeats, dim, output_size=output_size), split_dim, split))
    counts = torch.as_tensor(repeats, device=local.device)
    if counts.numel() not in (1, split.length) or counts.ndim > 1 or bool((counts < 0).any()):
        raise RuntimeError(f"repeats must be one count or {split.length}, and none negative")
    counts = counts.expand(split.length)
    runs = [(int(counts[start:stop].sum()), owner) for start, stop, owner in split]
    if output_size not in (None, sum(size for size, _ in runs)):
        raise RuntimeError(f"output_size is {output_size}, which is not the sum of the repeats")
    local = op(local, counts[split.positions(local.device)], dim)
    return finish(pack(local, dim, Split(runs, split.group)))

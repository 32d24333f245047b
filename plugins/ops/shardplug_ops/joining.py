"""`cat` and its kin, and repeats. Along the split dim they only lengthen the list of runs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import Group, ShardedTensor, Split, from_layout, full_tensor, rules, to_local
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import apart_from
from shardplug_ops._local import cat_local, unviewed, viewed
from shardplug_ops._shapes import (
    MAX_RUNS,
    axes_on,
    changed_on,
    cuts_of,
    even_cut,
    first_layout,
    leading_cuts,
    local_and_layout,
    moved_to,
    recut,
    splits_on,
    spread,
    with_cuts,
    wrap_dim,
)

family = Family()


def _is_skipped(x: Tensor) -> bool:
    """`cat` ignores a tensor of shape (0,), whatever the shape of the others."""
    return x.shape == (0,)


def _cat_along_split(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    joined = [x for x in tensors if not _is_skipped(x)]
    if not (leading := leading_cuts(joined)):
        return NotImplemented
    first = first_layout(joined)
    shape, dim = list(first.shape), wrap_dim(dim, len(first.shape))
    runs: dict[Group, list[tuple[int, int]]] = {s.group: [] for d, s in leading if d == dim}
    if not runs:
        return NotImplemented
    for x in joined:
        shape[dim] = x.shape[dim] if x.ndim == len(shape) else -1
        if list(x.shape) != shape:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}, but got "
                f"{list(first.shape)} and {list(x.shape)}"
            )
    across, parts = [cut for cut in leading if cut[0] != dim], []
    for x in tensors:
        if _is_skipped(x):
            parts.append(full_tensor(x))
            continue
        along = {
            split.group: (d, split) for d, split in cuts_of(x) if d == dim and split.group in runs
        }
        for group in runs:
            if group not in along:
                along[group] = even_cut(x.shape, dim, group, along.values())
            runs[group] += along[group][1].runs()
        parts.append(to_local(x, recut(first, x.shape, [*across, *along.values()])))
    shape[dim] = sum(x.shape[dim] for x in joined)
    splits = [Split(own, group) for group, own in runs.items()]
    layout = recut(first, shape, [*across, *((dim, split) for split in splits)])
    result = from_layout(cat_local(parts, dim), layout)
    # A loop that appends to a tensor would otherwise take ever longer for each turn.
    if any(len(split.owners) > max(MAX_RUNS, 4 * split.group.size) for split in splits):
        return moved_to(result, spread(layout, list(runs), dim))
    return result


@family.describes("cat concat concatenate", dims="moves", otherwise=_cat_along_split, mesh=True)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> rules.Dims | None:
    joined = [x for x in tensors if not _is_skipped(x)]
    if not joined or any(x.ndim != joined[0].ndim or not x.ndim for x in joined):
        return rules.Dims({})
    dim = wrap_dim(dim, joined[0].ndim)
    if any(own == dim and split.length for own, split in leading_cuts(joined)):
        return None
    labels = apart_from(joined[0], [dim])
    return rules.Dims(dict.fromkeys(joined, labels), labels)


@family.serves("stack", dims="moves")
def _stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if any(x.shape != tensors[0].shape for x in tensors):
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        raise RuntimeError(f"stack expects each tensor to be equal size, but got {shapes}")
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@family.serves("hstack", dims="moves")
def _hstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    parts = [torch.atleast_1d(x) for x in tensors]
    return torch.cat(parts, min(parts[0].ndim - 1, 1))


@family.serves("vstack row_stack", dims="moves")
def _vstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_2d(x) for x in tensors])


@family.serves("dstack", dims="moves")
def _dstack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_3d(x) for x in tensors], 2)


@family.serves("column_stack", dims="moves")
def _column_stack(op: Op, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


@family.serves("repeat", dims="moves")
def _repeat(op: Op, input: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
    if repeats is None:
        repeats = sizes[0] if isinstance(sizes[0], Sequence) else sizes
    if not input.ndim:
        return full_tensor(input).repeat(repeats)
    local, layout = local_and_layout(input)
    local, extra = local.repeat(repeats), len(repeats) - input.ndim
    cuts = [
        (dim + extra, Split(split.runs() * int(repeats[dim + extra]), split.group))
        for dim, split in layout.cuts
    ]
    return with_cuts(local, layout, cuts)


@family.serves("tile", dims="moves")
def _tile(op: Op, input: Tensor, dims: Sequence[int]) -> Tensor:
    return input.repeat((1,) * (input.ndim - len(dims)) + tuple(dims))


@family.serves("repeat_interleave", dims="moves")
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
    (local, layout), size = local_and_layout(input), input.shape[dim]
    finish = unviewed if isinstance(repeats, Tensor) else viewed
    if not axes_on(layout, [dim]):
        return finish(with_cuts(op(local, repeats, dim, output_size=output_size), layout))
    cuts = [cut for split in splits_on(layout, dim) for cut in split.cuts]
    if not isinstance(repeats, Tensor):
        least, *ends = repeats, *(cut * repeats for cut in cuts)
    else:
        if repeats.numel() not in (1, size) or repeats.ndim > 1:
            raise RuntimeError(f"repeats must be one count or {size}, not {list(repeats.shape)}")
        counts = repeats.to(local.device).expand(size)
        before = F.pad(counts.cumsum(0), [1, 0])  # how many come before each position
        # All the numbers are read at once, so that the host waits once, as it does in dense torch.
        numbers = [F.pad(counts, [0, 1]).min(), *(before[cut] for cut in cuts)]
        least, *ends = torch.stack(numbers).tolist()
        repeats = counts[layout.positions(dim, local.device)]
    new_cut = dict(zip(cuts, ends, strict=True))
    if least < 0:
        raise RuntimeError(f"repeats cannot be negative, but one is {least}")
    if output_size not in (None, new_cut[size]):
        raise RuntimeError(f"output_size is {output_size}, which is not the sum of the repeats")

    def repeated(split: Split) -> Split:
        return Split(((new_cut[b] - new_cut[a], owner) for a, b, owner in split), split.group)

    own = sum(new_cut[stop] - new_cut[start] for start, stop in layout.spans(dim))
    local = op(local, repeats, dim, output_size=own)
    return finish(with_cuts(local, layout, changed_on(layout.cuts, [dim], repeated)))

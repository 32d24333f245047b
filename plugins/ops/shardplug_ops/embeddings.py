"""`embedding` and `embedding_bag`, with the table split by rows or by columns.

A table's gradient is always dense, also with `sparse=True`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import (
    Group,
    Layout,
    PartialTensor,
    Split,
    checksum,
    full_tensor,
    layout_of,
    replicated,
    rules,
)
from shardplug_ops._checks import check_range
from shardplug_ops._family import Family, Op
from shardplug_ops._local import never_empty, pack, unpack
from shardplug_ops._shapes import even_layout, first_layout, moved_to, split_of, split_once

family = Family()


def _check_look_up(
    name: str, ids: Tensor, weight: Tensor, padding_idx: int | None, *more: Any
) -> int | None:
    """Check a look-up on every rank, and return `padding_idx` counted from 0."""
    if weight.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"{name} needs a 2-D table and int32 or int64 ids, not the shape "
            f"{list(weight.shape)} and {ids.dtype}"
        )
    rows = len(weight)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx {padding_idx} must be within the {rows} rows")
    message = f"{name}: index {{}} is out of range for the size {rows}"
    check_range(name, ids, 0, rows - 1, first_layout(weight, ids, more).group, IndexError, message)
    return None if padding_idx is None else padding_idx % rows


@torch.no_grad()
def _renorm(weight: Tensor, ids: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        used = full_tensor(ids).unique()
        rows = weight[used]
        norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
        weight.detach()[used] = rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)


def _by_batch(ids: Tensor, weight: Tensor, **options: Any) -> rules.Dims:
    return rules.Dims({ids: range(ids.ndim)}, range(ids.ndim), pad=True)


_embed_own_ids = rules.lift(F.embedding, _by_batch)


def _by_columns(weight: Tensor, look_up: Op) -> Tensor:
    """Each rank looks up every id in the columns that it has."""
    table, _, split = unpack(weight)
    out = look_up(never_empty(table, 1))
    return pack(out if split.local_size else out[..., :0].clone(), -1, split)


def _split_like_ids(out: Tensor, ids: Layout | None) -> Tensor:
    """Give each rank the rows of its own ids, rather than all rows."""
    if ids and ids.split and ids.dim is not None and ids.dim < out.ndim - 1:
        return moved_to(out, Layout(out.shape, ids.dim, ids.split))
    return out


@family.serves("F.embedding")
def _embedding(
    op: Op,
    input: Tensor,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    padding_idx = _check_look_up("embedding", input, weight, padding_idx)
    _renorm(weight, input, max_norm, norm_type)
    options: Any = {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq}
    if layout_of(weight) is None:
        # Frequencies are those of the whole batch.
        return _embed_own_ids(
            full_tensor(input) if scale_grad_by_freq else input, weight, **options
        )
    ids, weight = full_tensor(input), split_once(weight)
    dim, split = split_of(weight)
    if dim == 1:
        return _by_columns(weight, lambda table: op(ids, table, **options))
    held, rows = split.locate(ids.flatten())
    options["padding_idx"] = _own_row(split, padding_idx)
    table, rows = weight.local_tensor(), rows[held]
    # With no ids, the kernel has no second gradient.
    found = op(rows, table, **options) if len(rows) else table[:0]
    # Adding -0.0 changes nothing, not even the sign of a zero.
    term = found.new_full((ids.numel(), found.shape[1]), -0.0).index_put((held,), found)
    total = PartialTensor.from_local(term.view(*ids.shape, found.shape[1]), split.group)
    return _split_like_ids(total, layout_of(input))


def _own_row(split: Split, row: int | None) -> int | None:
    if row is None or not any(start <= row < stop for start, stop in split.spans):
        return None
    return split.local_position(row)


def _bags_by_batch(ids: Tensor, weight: Tensor, per_sample_weights: Any, **_: Any) -> rules.Dims:
    return rules.Dims({ids: "b", per_sample_weights: "b"}, "b", pad=True)


_pool_own_bags = rules.lift(F.embedding_bag, _bags_by_batch)


@family.serves("F.embedding_bag")
def _embedding_bag(
    op: Op,
    input: Tensor,
    weight: Any,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    padding_idx = _check_look_up(
        "embedding_bag", input, weight, padding_idx, offsets, per_sample_weights
    )
    options: Any = {
        "mode": mode,
        "scale_grad_by_freq": scale_grad_by_freq,
        "padding_idx": padding_idx,
    }
    if layout_of(weight) is None and input.ndim == 2 and offsets is None and not scale_grad_by_freq:
        _renorm(weight, input, max_norm, norm_type)
        return _pool_own_bags(input, weight, per_sample_weights=per_sample_weights, **options)
    ids, offsets, scales = rules.map_tensors(full_tensor, (input, offsets, per_sample_weights))
    options["include_last_offset"] = include_last_offset
    if (layout := layout_of(weight)) is None:
        return op(ids, weight, offsets, max_norm, norm_type, per_sample_weights=scales, **options)
    group = layout.group
    _check_bags(ids, weight, offsets, scales, {**options, "sparse": sparse}, group)
    _renorm(weight, ids, max_norm, norm_type)
    scales = None if scales is None else replicated(scales, group)
    if scale_grad_by_freq and layout.dim != 1:  # the kernel must see all the ids to count them
        weight = moved_to(weight, even_layout(weight.shape, 1, group))
    weight = split_once(weight)
    if split_of(weight)[0] == 1:
        return _by_columns(
            weight, lambda table: op(ids, table, offsets, per_sample_weights=scales, **options)
        )
    if offsets is None:
        edges = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
    else:
        edges = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(ids))
    total = _pool_rows(weight, ids.flatten(), edges.long(), scales, mode, padding_idx)
    return _split_like_ids(total, layout_of(input) if input.ndim == 2 else None)


def _check_bags(
    ids: Tensor, weight: Tensor, offsets: Any, scales: Any, options: dict[str, Any], group: Group
) -> None:
    with group.agreeing("embedding_bag") as facts:
        if offsets is not None and offsets.ndim == 1 and len(offsets):
            facts["the offsets"] = checksum(offsets)
            if offsets[0] != 0 or offsets[-1] > ids.numel() or (offsets.diff() < 0).any():
                raise RuntimeError(
                    f"offsets must start at 0, never fall, and not pass the {ids.numel()} ids"
                )
        # The dense op, on a table of one element, judges the other arguments.
        table = torch.zeros(1, 1, dtype=weight.dtype, device=weight.device)
        options = {**options, "padding_idx": None}
        with torch.no_grad():
            F.embedding_bag(
                torch.zeros_like(ids), table, offsets, per_sample_weights=scales, **options
            )


def _pool_rows(
    weight: Tensor, ids: Tensor, edges: Tensor, scales: Any, mode: str, padding_idx: int | None
) -> Tensor:
    """Each rank pools the rows that it has. Bag i is `ids[edges[i]:edges[i + 1]]`."""
    table, _, split = unpack(weight)
    table = never_empty(table, 0)
    counted = torch.arange(len(ids), device=ids.device) < edges[-1]
    if padding_idx is not None:
        counted &= ids != padding_idx
    held, rows = split.locate(ids.long())
    held &= counted

    def before_each_edge(mask: Tensor) -> Tensor:
        return F.pad(mask.cumsum(0), (1, 0))[edges]

    if mode == "max":
        term = _largest(table, rows, held, counted.cumsum(0), before_each_edge, split.group)
    else:
        rows, scales = rows[held], None if scales is None else scales.flatten()[held]
        if table.dtype is torch.float16:  # a rank's part of a bag may overflow where all of it fits
            used, rows = rows.unique(return_inverse=True)
            table = never_empty(table[used].float(), 0)
            scales = None if scales is None else scales.float()
        term = F.embedding_bag(
            rows,
            table,
            before_each_edge(held),
            mode="sum",
            per_sample_weights=scales,
            include_last_offset=True,
        )
    counts = before_each_edge(counted).diff().clamp(min=1).unsqueeze(1) if mode == "mean" else None
    if weight.dtype.itemsize >= 4:
        return PartialTensor.from_local(term if counts is None else term / counts, split.group)
    # In half precision, the sum is rounded and then divided, as in the dense kernel.
    total = PartialTensor.from_local(term, split.group)
    total = total if total.dtype is weight.dtype else total.to(weight.dtype)
    return total if counts is None else total / counts


def _largest(
    table: Tensor, rows: Tensor, held: Tensor, places: Tensor, before_each_edge: Any, group: Group
) -> Tensor:
    """This rank's term of `max` pooling: the elements that it wins.

    As in the dense kernel, the first of equal values wins, and so gets the gradient. `places`
    numbers the ids from 1, leaving out padding.
    """
    sizes = before_each_edge(held).diff()
    shape, last = (len(sizes), table.shape[1]), len(places) + 1
    bag = torch.repeat_interleave(sizes).unsqueeze(1).expand(-1, shape[1])
    place, values = places[held].unsqueeze(1), table.detach()[rows[held]]
    # That kernel keeps a NaN that comes first in its bag, and skips any other.
    opens = place == before_each_edge(places.diff(prepend=places.new_zeros(1)))[bag] + 1
    values = torch.where(values.isnan(), torch.where(opens, math.inf, -math.inf), values)

    best = values.new_full(shape, -math.inf).scatter_reduce_(0, bag, values, "amax")
    best = group.all_gather(best).view(group.size, *shape).amax(0)
    tied = torch.where(values == best.gather(0, bag), place, last)
    mine = bag.new_full(shape, last).scatter_reduce_(0, bag, tied, "amin")
    wins = (mine == group.all_gather(mine).view(group.size, *shape).amin(0)) & (mine < last)

    row_at = rows.new_zeros(last + 1).index_put_((places[held],), rows[held])
    return table.gather(0, row_at[mine]).masked_fill(~wins, 0)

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
    collectives,
    from_layout,
    full_tensor,
    groups_of,
    layout_of,
    replicated,
    rules,
    to_local,
)
from shardplug_ops._checks import check_range
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import present
from shardplug_ops._local import never_empty, pack, unpack
from shardplug_ops._shapes import (
    axes_on,
    even_layout,
    moved_to,
    own_part,
    sharded_layout,
    split_of,
    split_once,
)

family = Family(mesh=True)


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
    check_range(name, ids, 0, rows - 1, groups_of(weight, ids, more), IndexError, message)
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


def _split_like_ids(out: Tensor, ids: Layout | None, axes: list[Group]) -> Tensor:
    """Over `axes`, give each rank the rows of its own ids, rather than all rows."""
    cuts = [cut for cut in (ids.cuts if ids else ()) if cut[1].group in axes]
    if (added := Layout.from_cuts(out.shape, cuts)) is None:
        return out
    return moved_to(out, own.joined(added) if (own := layout_of(out)) else added)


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
    weight = split_once(weight)
    batch, layout = _meeting(None if scale_grad_by_freq else layout_of(input), weight)
    ids = to_local(input, batch)
    table = to_local(weight, layout, sum_gradient_over=batch.groups if batch else ())
    columns, table = table.shape[1], never_empty(table, 1)

    def look_up(rows: Tensor) -> Tensor:
        # With no ids, the kernel has no second gradient.
        return op(rows, table, **options) if rows.numel() else table[rows]

    if layout and (owners := axes_on(layout, [0])):
        held, rows = (split := own_part(layout, 0)).locate(ids)
        options["padding_idx"] = _own_row(split, padding_idx)
        found = look_up(rows[held])
        # Adding -0.0 changes nothing, not even the sign of a zero.
        out = found.new_full((*ids.shape, table.shape[1]), -0.0).index_put((held,), found)
    else:
        owners, out = [], look_up(ids)
    out = out if columns else out[..., :0].clone()
    cuts = [(input.ndim, split) for dim, split in (layout.cuts if layout else ()) if dim == 1]
    own = Layout.from_cuts((*input.shape, weight.shape[1]), [*(batch.cuts if batch else ()), *cuts])
    if not owners:
        return from_layout(out, own) if own else out
    return _split_like_ids(PartialTensor.from_local(out, owners, own), layout_of(input), owners)


def _meeting(ids: Layout | None, weight: Tensor) -> tuple[Layout | None, Layout | None]:
    """The layouts in which the ids and the table meet, which have no axis in common.

    The ids are gathered over an axis that cuts both, unless the table is cut only to be stored.
    """
    layout = sharded_layout(weight)
    if ids is None or not ids.cuts:
        return None, layout
    table = layout.without(*(g for g in ids.groups if layout.roles.get(g) == "storage"))
    return ids.without(*(table.groups if table else ())), table


def _own_row(split: Split, row: int | None) -> int | None:
    if row is None or not any(start <= row < stop for start, stop in split.spans):
        return None
    return split.local_position(row)


def _bags_dims(
    ids: Tensor, weight: Tensor, offsets: Any = None, *, per_sample_weights: Any, **options: Any
) -> rules.Dims:
    batch = ["bag" if _has_own_bags(ids, offsets, options) else None]
    table = ["row", "column"] if layout_of(weight) else []
    inputs = present((ids, batch), (per_sample_weights, batch), (weight, table))
    return rules.Dims(inputs, [*batch, *table[1:]], coupled=table[:1], pad=True)


def _has_own_bags(ids: Tensor, offsets: Any, options: dict[str, Any]) -> bool:
    """Whether each row of the ids can be pooled without the others."""
    return ids.ndim == 2 and offsets is None and not options["scale_grad_by_freq"]


_pool_own_bags = rules.lift(F.embedding_bag, _bags_dims)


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
    if layout_of(weight) is None and _has_own_bags(input, offsets, options):
        _renorm(weight, input, max_norm, norm_type)
        return _pool_own_bags(input, weight, per_sample_weights=per_sample_weights, **options)
    ids, offsets, scales = input, rules.map_tensors(full_tensor, offsets), per_sample_weights
    options["include_last_offset"] = include_last_offset
    if (layout := layout_of(weight)) is None:
        ids, scales = rules.map_tensors(full_tensor, (ids, scales))
        return op(ids, weight, offsets, max_norm, norm_type, per_sample_weights=scales, **options)
    group, *others = axes = groups_of(ids, weight, scales)
    _check_bags(ids, weight, offsets, scales, {**options, "sparse": sparse}, axes)
    _renorm(weight, ids, max_norm, norm_type)
    if others:
        return _pool_own_bags(ids, weight, offsets, per_sample_weights=scales, **options)
    ids = full_tensor(ids)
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
    bags = layout_of(input) if input.ndim == 2 else None
    return _split_like_ids(total, bags, axes_on(bags, [0]))


def _check_bags(
    ids: Tensor, weight: Tensor, offsets: Any, scales: Any, options: dict[str, Any], axes: Any
) -> None:
    with collectives.agreeing(axes, "embedding_bag") as facts:
        if offsets is not None and offsets.ndim == 1 and len(offsets):
            facts["the offsets"] = checksum(offsets)
            if offsets[0] != 0 or offsets[-1] > ids.numel() or (offsets.diff() < 0).any():
                raise RuntimeError(
                    f"offsets must start at 0, never fall, and not pass the {ids.numel()} ids"
                )
        # The dense op, on a table of one element, judges the other arguments.
        table = torch.zeros(1, 1, dtype=weight.dtype, device=weight.device)
        options = {**options, "padding_idx": None}
        ids, scales = rules.map_tensors(
            lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), (ids, scales)
        )
        F.embedding_bag(ids, table, offsets, per_sample_weights=scales, **options)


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

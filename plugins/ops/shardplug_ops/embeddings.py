"""`embedding` and `embedding_bag`, with the table split by rows or by columns.

A table's gradient is always dense, also with `sparse=True`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import (
    Layout,
    PartialTensor,
    Split,
    checksum,
    collectives,
    from_layout,
    full_tensor,
    groups_of,
    layout_of,
    rules,
    to_local,
)
from shardplug_ops._checks import assert_on_device, check_range, compare_later
from shardplug_ops._family import Family, Op
from shardplug_ops._local import never_empty, trimmed, with_extra_slice
from shardplug_ops._reducing import cast
from shardplug_ops._shapes import (
    Cut,
    axes_on,
    cuts_of,
    moved_to,
    own_part,
    sharded_layout,
    split_once,
    splits_on,
    spread,
    with_cuts,
)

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
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx {padding_idx} must be within the {rows} rows")
    message = f"{name}: index {{}} is out of range for the size {rows}"
    check_range(name, ids, 0, rows - 1, groups_of(weight, ids, more), IndexError, message)
    return None if padding_idx is None else padding_idx % rows


def _renorm(weight: Tensor, ids: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is None:
        return
    with torch.no_grad():
        used = full_tensor(ids).flatten()
        used = used.unique() if rules.is_readable(used) else used  # repeats get the same values
        rows = weight[used]
        norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
        weight.detach()[used] = rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)


def _by_batch(ids: Tensor, weight: Tensor, **options: Any) -> rules.Dims:
    return rules.Dims({ids: range(ids.ndim)}, range(ids.ndim), pad=True)


_embed_own_ids = rules.lift(F.embedding, _by_batch)


class _LocalLookup:
    """This rank's ids and its part of a sharded table, moved so that no axis cuts both.

    The first `kept` dims of the ids are also dims of the result, and with `keep_cuts` they stay
    cut. Where an axis cuts both, the ids are gathered, or the table if its cut is only for storage.
    """

    def __init__(self, input: Tensor, weight: Tensor, kept: int, keep_cuts: bool) -> None:
        self.wanted = [cut for cut in cuts_of(input) if cut[0] < kept]
        layout: Layout | None = sharded_layout(weight := split_once(weight))
        self.batch = None
        if layout and self.wanted and keep_cuts:
            axes = (split.group for _, split in self.wanted)
            layout = layout.without(*(g for g in axes if layout.roles.get(g) == "storage"))
            cuts = (cut for cut in self.wanted if not (layout and cut[1].group in layout.groups))
            self.batch = Layout.from_cuts(input.shape, cuts)
        self.ids = to_local(input, self.batch) if self.batch else full_tensor(input)
        table = to_local(weight, layout, sum_gradient_over=self.batch.groups if self.batch else ())
        self.table, self.axes = never_empty(table, 1), layout.groups if layout else ()
        #: The axes that cut the table's rows, and the rows that they leave this rank.
        self.owners = axes_on(layout, [0])
        self.rows = own_part(layout, 0) if layout and self.owners else None
        self.columns = splits_on(layout, 1) if layout else []

    def result(self, out: Tensor) -> Tensor:
        """The result, from this rank's term of it. That may have been padded where it is empty."""
        cuts = [*(self.batch.cuts if self.batch else ())]
        cuts += [(out.ndim - 1, split) for split in self.columns]
        layout = _result_layout(out.shape, *cuts)
        out = trimmed(out, layout)
        if not self.owners:
            return from_layout(out, layout) if layout else out
        total = PartialTensor.from_local(out, self.owners, layout)
        # Give each rank the rows of its own ids, rather than all rows.
        added = [cut for cut in self.wanted if cut[1].group in self.owners]
        target = added and _result_layout(out.shape, *cuts, *added)
        return moved_to(total, target) if target else total


@rules.cached
def _result_layout(local_shape: torch.Size, *cuts: Cut) -> Layout | None:
    lengths = {dim: split.length for dim, split in cuts}
    return Layout.from_cuts([lengths.get(dim, n) for dim, n in enumerate(local_shape)], cuts)


def _table_dims(op: Op, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> rules.Dims:
    """A look-up is a sum over the table's rows, of which one counts."""
    ids = list(range(input.ndim))
    if kwargs.get("sparse"):  # a sharded parameter's gradient is dense
        return rules.Dims({})
    return rules.Dims({input: ids, weight: ["row", "column"]}, [*ids, "column"], summed=["row"])


@family.serves("F.embedding", dims=_table_dims)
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
    local = _LocalLookup(input, weight, input.ndim, not scale_grad_by_freq)
    ids, table = local.ids, local.table

    def look_up(rows: Tensor, table: Tensor) -> Tensor:
        # With no ids, the kernel has no second gradient.
        return op(rows, table, **options) if rows.numel() else table[rows]

    if local.rows is None:
        return local.result(look_up(ids, table))
    # Other ranks' ids read a row too, so that no shape depends on the ids.
    held, rows = local.rows.locate(ids)
    options["padding_idx"] = _own_row(local.rows, padding_idx)
    if scale_grad_by_freq:  # they must not count as uses of that row
        rows, table = rows.masked_fill(~held, len(table)), with_extra_slice(table, 0)
    found = look_up(rows, never_empty(table, 0))
    # Adding -0.0 changes nothing, not even the sign of a zero.
    return local.result(torch.where(held.unsqueeze(-1), found, found.new_full((), -0.0)))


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
    by_bag = input.ndim == 2 and offsets is None and not scale_grad_by_freq
    if layout_of(weight) is None and by_bag:
        _renorm(weight, input, max_norm, norm_type)
        return _pool_own_bags(input, weight, per_sample_weights=per_sample_weights, **options)
    offsets, scales = rules.map_tensors(full_tensor, offsets), per_sample_weights
    options["include_last_offset"] = include_last_offset
    if layout_of(weight) is None:
        ids, scales = rules.map_tensors(full_tensor, (input, scales))
        return op(ids, weight, offsets, max_norm, norm_type, per_sample_weights=scales, **options)
    _check_bags(input, weight, offsets, scales, {**options, "sparse": sparse})
    _renorm(weight, input, max_norm, norm_type)
    if scale_grad_by_freq:  # the kernel must see all the ids to count them
        layout = sharded_layout(weight)
        by_rows = axes_on(layout, [0]) if layout.cuts else layout.groups
        weight = moved_to(weight, spread(layout, by_rows, 1))
    local = _LocalLookup(input, weight, input.ndim - 1, by_bag)
    ids = local.ids
    if scales is not None:
        scales = to_local(scales, local.batch, sum_gradient_over=local.axes)
    if local.batch:
        ids, scales = rules.map_tensors(lambda x: never_empty(x, 0), (ids, scales))
    if local.rows is None:
        return local.result(op(ids, local.table, offsets, per_sample_weights=scales, **options))
    if offsets is None:
        edges = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
    else:
        edges = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(ids))
    return _pool_rows(local, ids.flatten(), edges.long(), scales, mode, padding_idx)


def _check_bags(
    ids: Tensor, weight: Tensor, offsets: Any, scales: Any, options: dict[str, Any]
) -> None:
    axes, on_host = groups_of(ids, weight, scales), weight.device.type == "cpu"
    with collectives.agreeing(axes if on_host else (), "embedding_bag") as facts:
        if offsets is not None and offsets.ndim == 1 and len(offsets):
            fits = (F.pad(offsets, (0, 1), value=ids.numel()).diff() >= 0) & (offsets[0] == 0)
            problem = f"offsets must start at 0, never fall, and not pass the {ids.numel()} ids"
            if not rules.is_readable(offsets):
                assert_on_device(fits, problem)
                compare_later(offsets, axes)
            elif fits.all():
                facts["the offsets"] = checksum(offsets)
            else:
                raise RuntimeError(problem)
        # The dense op, on a table of one element, judges the other arguments.
        table = torch.zeros(1, 1, dtype=weight.dtype, device=weight.device)
        options = {**options, "padding_idx": None}
        ids, scales = rules.map_tensors(
            lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), (ids, scales)
        )
        F.embedding_bag(ids, table, offsets, per_sample_weights=scales, **options)


def _pool_rows(
    local: _LocalLookup, ids: Tensor, edges: Tensor, scales: Any, mode: str, padding_idx: int | None
) -> Tensor:
    """Each rank pools the rows that it has. Bag i is `ids[edges[i]:edges[i + 1]]`."""
    assert local.rows
    table, dtype = never_empty(local.table, 0), local.table.dtype
    counted = torch.arange(len(ids), device=ids.device) < edges[-1]
    if padding_idx is not None:
        counted &= ids != padding_idx
    held, rows = local.rows.locate(ids.long())
    held &= counted
    # The ids that this rank holds. On an accelerator, the host would have to wait to learn their
    # number, so all the others follow them, outside any bag.
    readable = rules.is_readable(held)
    order = held.nonzero().flatten() if readable else (~held).byte().argsort(stable=True)
    rows = rows[order]
    own_edges, counted_edges = (F.pad(mask.cumsum(0), (1, 0))[edges] for mask in (held, counted))
    if mode == "max":
        places = counted.cumsum(0)[order]
        term = _largest(table, rows, own_edges, places, counted_edges, local.owners)
    else:
        scales = None if scales is None else scales.flatten().masked_fill(~held, 0)[order]
        term = _summed(table, rows, own_edges, scales)
    counts = counted_edges.diff().clamp(min=1).unsqueeze(1) if mode == "mean" else None
    if dtype.itemsize >= 4:
        return local.result(term if counts is None else term / counts)
    # In half precision, the sum is rounded and then divided, as in the dense kernel.
    total = cast(local.result(term), dtype)
    if counts is not None and local.batch:
        counts = with_cuts(counts[: len(local.ids)], local.batch)
    return total if counts is None else total / counts


def _summed(table: Tensor, rows: Tensor, edges: Tensor, scales: Tensor | None) -> Tensor:
    """This rank's term of `sum` pooling. Rows after the last edge are in no bag."""
    bags, device = len(edges) - 1, rows.device
    if table.dtype is torch.float16:  # a rank's part of a bag may overflow where all of it fits
        if rules.is_readable(rows):
            used, rows = rows.unique(return_inverse=True)
        else:
            used, rows = rows, torch.arange(len(rows), device=device)
        table = never_empty(table[used].float(), 0)
        scales = None if scales is None else scales.float()
    if not rules.is_readable(rows):
        # The kernel must put every row in a bag, and sums a bag in one thread. So the rest are
        # dealt out to many spare bags.
        spare = max(bags, 1)
        ends = torch.arange(1, spare + 1, device=device) * -(-len(rows) // spare) + edges[-1]
        edges = torch.cat([edges, ends.clamp(max=len(rows))])
    sums = F.embedding_bag(
        rows, table, edges, mode="sum", per_sample_weights=scales, include_last_offset=True
    )
    return sums[:bags]


def _largest(
    table: Tensor, rows: Tensor, edges: Tensor, places: Tensor, before: Tensor, owners: Any
) -> Tensor:
    """This rank's term of `max` pooling: the elements that it wins.

    As in the dense kernel, the first of equal values wins, and so gets the gradient. `places`
    numbers the rows from 1 among all ranks' ids but padding. `before` counts those at each edge.
    """
    # The rows after the last edge go to one more bag, which is dropped.
    shape, none = (len(edges), table.shape[1]), torch.iinfo(torch.int64).max
    numbers = torch.arange(len(rows), device=rows.device)
    bag = (torch.searchsorted(edges, numbers, right=True) - 1).unsqueeze(1)
    place, values = places.unsqueeze(1), table.detach()[rows]
    # That kernel keeps a NaN that comes first in its bag, and skips any other.
    opens, bag = place == before[bag] + 1, bag.expand(-1, shape[1])
    values = torch.where(values.isnan(), torch.where(opens, math.inf, -math.inf), values)

    best = values.new_full(shape, -math.inf).scatter_reduce_(0, bag, values, "amax")
    for group in owners:
        best = group.all_gather(best).view(group.size, *shape).amax(0)
    loses = values != best.gather(0, bag)
    tied = numbers.unsqueeze(1).masked_fill(loses, len(rows))
    winner = bag.new_full(shape, len(rows)).scatter_reduce_(0, bag, tied, "amin")[:-1]
    first = mine = with_extra_slice(places, 0, none)[winner]
    for group in owners:
        first = group.all_gather(first).view(group.size, *first.shape).amin(0)
    wins = (mine == first) & (mine < none)
    return table.gather(0, with_extra_slice(rows, 0)[winner]).masked_fill(~wins, 0)

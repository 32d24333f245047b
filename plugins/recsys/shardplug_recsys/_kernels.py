"""Work on one rank's part of a table: compiled for float32 on the CPU, else in plain torch.

Pooling is always torch's, which measured as fast as a prefetching kernel of our own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import ShardedTensor
from shardplug_recsys._bags import Bags
from shardplug_recsys._reading import Reading

try:
    from shardplug_recsys import _native

    COMPILED = True
except ImportError:
    COMPILED = False


def local(x: Tensor) -> Tensor:
    """This rank's part of a table or of its state, which is all of a replicated one."""
    return x.local_tensor() if isinstance(x, ShardedTensor) else x


def compiled_for(table: Tensor) -> bool:
    """Whether the compiled kernels can update it."""
    return COMPILED and table.is_cpu and table.dtype is torch.float32 and table.is_contiguous()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a table's gradients are summed."""
    return torch.promote_types(dtype, torch.float32)


def prefer_huge_pages(table: Tensor) -> None:
    """With small pages, nearly every random row also misses the TLB."""
    if COMPILED and table.is_cpu and table.is_contiguous() and table.numel():
        _native.prefer_huge_pages(table.detach().flatten().view(torch.uint8).numpy())


def select(bags: Bags, rows: range, skip: int | None = None) -> Reading[Bags]:
    """The same bags with only the ids in `rows`, counted from its start, and without `skip`."""
    ids, offsets, weights = bags
    if COMPILED and ids.is_cpu and (weights is None or weights.dtype is torch.float32):
        out = Bags(*(x if x is None else torch.empty_like(x) for x in bags))  # type: ignore[arg-type]
        skip = -1 if skip is None else skip
        kept = _native.select(_arrays(bags), _arrays(out), rows.start, rows.stop, skip)
        return Bags(
            out.ids[:kept], out.offsets, None if out.weights is None else out.weights[:kept]
        )
    keep = (ids >= rows.start) & (ids < rows.stop)
    if skip is not None:
        keep &= ids != skip
    offsets = F.pad(keep.cumsum(0), (1, 0))[offsets]
    (count,) = yield offsets[-1:]
    places = _true_places(keep, count)
    return Bags(ids[places] - rows.start, offsets, None if weights is None else weights[places])


def distinct(ids: Tensor) -> Reading[tuple[Tensor, Tensor, Tensor]]:
    """The distinct ids in rising order, the order that sorts `ids`, and the offsets of its runs."""
    ids, order = ids.sort(stable=True)
    opens = F.pad(ids, (1, 1), value=-1).diff() != 0
    (count,) = yield opens.sum()[None]
    offsets = _true_places(opens, count) if count else ids.new_zeros(1)
    return ids[offsets[:-1]], order, offsets


def _true_places(mask: Tensor, count: int) -> Tensor:
    return mask.nonzero_static(size=count).flatten()


def pool(table: Tensor, bags: Bags) -> Tensor:
    """The weighted sum of each bag's rows."""
    if not (len(bags.ids) and table.numel()):
        return table.new_zeros(bags.batch, table.shape[1])
    weights = None if bags.weights is None else bags.weights.to(table.dtype)
    return F.embedding_bag(
        bags.ids,
        table,
        bags.offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


def add(table: Tensor, bags: Bags, grads: Tensor, scale: float) -> Reading[None]:
    """Add `scale` times the gradient of `pool` to `table`."""
    if compiled_for(table):
        _native.add(table.numpy(), _arrays(bags), grads.float().numpy(), scale)
    else:
        rows, grad = yield from _summed_by_row(bags, grads)
        _add_rows(table, rows, grad, scale)


def adagrad(
    table: Tensor,
    sums: Tensor,
    bags: Bags,
    grads: Tensor,
    *,
    first: int,
    scale: float,
    lr: float,
    eps: float,
) -> Reading[None]:
    """One step, row-wise if `sums` is flat. `table` has the columns of `grads` from `first` on."""
    by_row = sums.ndim == 1
    if compiled_for(table) and compiled_for(sums):
        arrays = table.numpy(), _arrays(bags), grads.float().numpy(), sums.numpy()
        _native.adagrad(*arrays, by_row, first, scale, lr, eps)
        return
    rows, grad = yield from _summed_by_row(bags, grads)
    squares = grad.mul_(scale).square()
    totals = (squares.mean(1) if by_row else squares).add_(sums[rows])
    sums[rows] = totals.to(sums.dtype)
    roots = totals.sqrt_().add_(eps)
    step = grad.narrow(1, first, table.shape[1]).div_(roots[:, None] if by_row else roots)
    _add_rows(table, rows, step, -lr)


def _summed_by_row(bags: Bags, grads: Tensor) -> Reading[tuple[Tensor, Tensor]]:
    """The distinct ids and their gradients. Atomic adds would let replicas round differently."""
    rows, order, offsets = yield from distinct(bags.ids)
    bag_of = torch.repeat_interleave(bags.offsets.diff(), output_size=len(order))
    weights = None if bags.weights is None else bags.weights[order]
    return rows, pool(grads, Bags(bag_of[order], offsets, weights))


def _add_rows(table: Tensor, rows: Tensor, change: Tensor, scale: float) -> None:
    if change.dtype is table.dtype:
        table.index_add_(0, rows, change.mul_(scale))
    else:  # round once, after adding
        table[rows] = change.mul_(scale).add_(table[rows]).to(table.dtype)


def _arrays(bags: Bags) -> tuple[Any, Any, Any]:
    """Bags as the compiled kernels take them."""
    weights = None if bags.weights is None else bags.weights.float().numpy()
    return bags.ids.numpy(), bags.offsets.numpy(), weights

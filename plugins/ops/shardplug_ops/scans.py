"""Running sums and products. Along the split dim, only each run's total travels."""

import math
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, from_layout, replicated, rules
from shardplug_ops._family import Family, Op
from shardplug_ops._reducing import crosses_ranks, result_dtype, widened
from shardplug_ops._shapes import sharded_layout, split_of, wrap_dim

family = Family()
family.rule(rules.along, "cummax cummin")

# How a scan combines two values, and the value that changes nothing.
_MONOIDS: dict[Op, tuple[Op, float]] = {
    torch.cumsum: (torch.add, 0),
    torch.cumprod: (torch.mul, 1),
    torch.logcumsumexp: (torch.logaddexp, -math.inf),
}


@family.serves("cumsum cumprod logcumsumexp", otherwise=rules.along)
def _scan(op: Op, input: Tensor, dim: int, **options: Any) -> Any:
    dim = wrap_dim(dim, input.ndim)
    if not crosses_ranks(input, [dim]) or sharded_layout(input).split is None:
        return NotImplemented
    dtype = result_dtype(op, input, dim, **options)
    x: Any = widened(input, dtype)
    split = split_of(x)[1]
    sizes = [stop - start for start, stop in split.spans]
    scanned = torch.cat([op(run, dim) for run in x.local_tensor().split(sizes or [0], dim)], dim)
    counts = torch.tensor(sizes, dtype=torch.int64, device=x.device)

    runs = Split([(1, owner) for owner in split.owners], split.group)
    shape = [runs.length if d == dim else size for d, size in enumerate(x.shape)]
    totals = from_layout(scanned.index_select(dim, counts.cumsum(0) - 1), Layout(shape, dim, runs))
    combine, neutral = _MONOIDS[op]
    through = op(replicated(totals, split.group), dim)
    before = torch.cat([torch.full_like(through.narrow(dim, 0, 1), neutral), through], dim)
    carried = before.index_select(dim, runs.positions(x.device).repeat_interleave(counts))
    return from_layout(combine(scanned, carried).to(dtype), sharded_layout(x).bare)


@family.serves("cumsum_ cumprod_")
def _scan_in_place(op: Op, input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    scan = torch.cumsum if op is Tensor.cumsum_ else torch.cumprod
    # The scan saves its operand for backward, which the copy would overwrite.
    return input.copy_(scan(input.clone(), dim, dtype=dtype or input.dtype))

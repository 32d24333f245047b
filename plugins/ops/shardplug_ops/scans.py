"""Running sums and products. Along the split dim, only each run's total travels."""

import math
from typing import Any

import torch
from torch import Tensor

from shardplug import Layout, Split, from_layout, rules, to_local
from shardplug_ops._family import Family, Op
from shardplug_ops._local import cat_local
from shardplug_ops._reducing import crosses_ranks, result_dtype, widened
from shardplug_ops._shapes import axes_on, joint_runs, recut, sharded_layout, wrap_dim

family = Family()
# On an empty tensor these ops give a constant gradient, so a rank with an empty shard would drop
# out of a second backward pass.
family.rule(rules.along, "cummax cummin", pad=True)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Unlike `torch.logaddexp`, this has a second gradient where one term is -inf."""
    return torch.stack([a, b]).logsumexp(0)


def _scanned(op: Op, x: Tensor, dim: int) -> Tensor:
    """One step of a scan, on a plain tensor. Parts of its result may count for nothing."""
    out = op(x, dim)
    if op is torch.logcumsumexp and out.requires_grad:
        # Its backward takes the gradient's log, so a zero would spoil the second gradient.
        out.register_hook(lambda grad: grad if grad is None else grad.masked_fill(grad == 0, 0))
    return out


# How a scan combines two values, and the value that changes nothing.
_MONOIDS: dict[Op, tuple[Op, float]] = {
    torch.cumsum: (torch.add, 0),
    torch.cumprod: (torch.mul, 1),
    torch.logcumsumexp: (_logaddexp, -math.inf),
}


@family.serves("cumsum cumprod logcumsumexp", otherwise=rules.along)
def _scan(op: Op, input: Tensor, dim: int, **options: Any) -> Any:
    dim = wrap_dim(dim, input.ndim)
    if not crosses_ranks(input, [dim]) or not sharded_layout(input).cuts:
        return NotImplemented
    dtype = result_dtype(op, input, dim, **options)
    if input.is_complex() and not dtype.is_complex:
        return NotImplemented  # the dense gradient reads the imaginary parts that the cast drops
    x = widened(input, dtype)
    if op is torch.logcumsumexp and x.requires_grad:
        if x.is_complex():
            return NotImplemented  # in parts, its second gradient would be NaN
        # A run that starts with -inf gets NaN gradients, though dense does so only at the start.
        masked = x == -math.inf
        x = x.masked_fill(masked & ((~masked).cumsum(dim) > 0), -math.inf)
    layout = sharded_layout(x).bare
    runs, lengths = _runs(layout, dim)
    sizes = [size for start, stop in runs.spans(dim) for size in lengths[start:stop]]
    parts = to_local(x, layout).split(sizes or [0], dim)
    scanned = cat_local([_scanned(op, run, dim) for run in parts], dim)
    counts = torch.cat([torch.full((len(sizes[:1]),), n, device=x.device) for n in sizes or [0]])

    # Each run is then combined with the total of all runs before it.
    totals = from_layout(scanned.index_select(dim, counts.cumsum(0) - 1), runs)
    combine, neutral = _MONOIDS[op]
    axes = axes_on(layout, [dim])
    through = _scanned(op, to_local(totals, runs.without(*axes), sum_gradient_over=axes), dim)
    before = torch.cat([torch.full_like(through.narrow(dim, 0, 1), neutral), through], dim)
    run_of = runs.positions(dim, x.device).repeat_interleave(counts, output_size=sum(sizes))
    carried = before.index_select(dim, run_of)
    return from_layout(combine(scanned, carried).to(dtype), layout)


@rules.cached
def _runs(layout: Layout, dim: int) -> tuple[Layout, list[int]]:
    """A layout with one slice for each run of `dim` that no axis cuts, and the runs' lengths."""
    runs, cuts = joint_runs(layout, dim), [cut for cut in layout.cuts if cut[0] != dim]
    for at, group in enumerate(axes_on(layout, [dim])):
        cuts.append((dim, Split([(1, owners[at]) for _, _, owners in runs], group)))
    shape = [*layout.shape[:dim], len(runs), *layout.shape[dim + 1 :]]
    return recut(layout, shape, cuts), [stop - start for start, stop, _ in runs]


@family.serves("cumsum_ cumprod_")
def _scan_in_place(op: Op, input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    scan = torch.cumsum if op is Tensor.cumsum_ else torch.cumprod
    if dtype not in (None, input.dtype):
        raise RuntimeError(f"Bad in-place call: the tensor is {input.dtype}, but dtype is {dtype}")
    # The scan saves its operand for backward, which the copy would overwrite.
    return input.copy_(scan(input.clone(), dim, dtype=input.dtype))

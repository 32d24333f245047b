"""Random values that do not depend on the layout.

Each rank draws the whole tensor's values, a block at a time, and keeps its own. That takes as long
as a dense fill but needs only a shard's memory, and it advances all ranks' generators alike.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardplug._layout.layout import Box
from shardplug._tensor.sharded import ShardedTensor, tag

# A multiple of 16, since the CPU's normal_ works on 16 values at a time.
_BLOCK = 2**20


def random_like(
    x: ShardedTensor,
    fill: Callable[[Tensor], object],
    dtype: torch.dtype | None = None,
    *,
    in_place: bool = False,
) -> ShardedTensor:
    """Return a new tensor laid out as `x`, holding what `fill` would put in the dense one.

    `fill` draws in place into a flat, plain tensor, as `Tensor.uniform_` does. With `in_place`,
    the values go into the memory of `x`, which must be contiguous. That records no gradient.
    """
    layout = x._layout.fresh
    if in_place:
        local = x.local_tensor().detach()
        torch.autograd.graph.increment_version(local)  # also on a rank that holds nothing
    else:
        local = torch.empty_strided(
            layout.local_shape, layout.local_strides, dtype=dtype or x.dtype, device=x.device
        )
    # Dense kernels fill a tensor in memory order, so the dims are permuted into that order.
    order = layout.order or range(len(layout.shape))
    shape = [layout.shape[dim] for dim in order]
    held = {
        Box(tuple(box.offsets[d] for d in order), tuple(box.sizes[d] for d in order), 0): (
            piece.permute(*order) if shape else piece
        )
        for box, piece in layout.pieces(local).items()
    }
    for start, values in _blocks(local, math.prod(shape), fill):
        for drawn in _boxes(start, start + len(values), shape):
            count = math.prod(drawn.sizes)
            part, values = values[:count].view(drawn.sizes), values[count:]
            for box, piece in held.items():
                if shared := box.overlap(drawn):
                    shared.of(piece, box.offsets).copy_(shared.of(part, drawn.offsets))
    return tag(local, layout)


def _blocks(
    like: Tensor, total: int, fill: Callable[[Tensor], object]
) -> Iterator[tuple[int, Tensor]]:
    """Draw `total` values, and yield each block of them with the position at which it starts."""
    if like.is_meta or not total:
        fill(like.new_empty(0))  # it still checks its arguments
        return
    # The last block takes the remainder too: normal_ treats a short tensor differently.
    starts = range(0, max(total - _BLOCK + 1, 1), _BLOCK)
    for start in starts:
        values = like.new_empty(total - start if start == starts[-1] else _BLOCK)
        fill(values)
        yield start, values


def _boxes(start: int, stop: int, shape: list[int]) -> Iterator[Box]:
    """Yield, in order, the few boxes that cover a range of positions in the flattened tensor."""
    if not shape:
        yield Box((), (), 0)
        return
    inner = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        at = tuple(start // step % size for step, size in zip(inner, shape, strict=True))
        dim = next(d for d, step in enumerate(inner) if start % step == 0 and step <= stop - start)
        count = min(shape[dim] - at[dim], (stop - start) // inner[dim])
        yield Box(at, (*[1] * dim, count, *shape[dim + 1 :]), 0)
        start += count * inner[dim]

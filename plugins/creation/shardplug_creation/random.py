"""Random values that do not depend on the layout, and advance all ranks' generators alike.

On the CPU they are dense torch's. Its generator cannot skip ahead, so each rank draws the whole
tensor, a block at a time, and keeps its own values. On an accelerator a value is a function of a
key and of its global position, so a rank computes only its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardplug import Box, ShardedTensor, from_layout, layout_of
from shardplug_creation import philox
from shardplug_creation.distributions import Distribution, distribution_of

Fill = Callable[[Tensor], object]

# A multiple of 16, since the CPU's normal_ works on 16 values at a time.
_BLOCK = 2**20


def random_like(
    x: Tensor, fill: Fill, dtype: torch.dtype | None = None, *, in_place: bool = False
) -> Tensor:
    """Return a new tensor laid out as `x`, with values from `fill` that no layout would change.

    `fill` draws in place into a plain tensor, as `Tensor.uniform_` does. If it is one such call,
    a rank on an accelerator draws only its part. With `in_place`, the values go into the memory of
    `x`, which must be contiguous. That records no gradient.
    """
    if not isinstance(x, ShardedTensor) or not (own := layout_of(x)):
        values = x.detach() if in_place else torch.empty_like(x, dtype=dtype)
        if not _drawn_by_position({Box.whole(x.shape): values}, values, x.shape, fill):
            fill(values)
        return values
    layout = own.fresh
    if in_place:
        local = x.local_tensor().detach()
        torch.autograd.graph.increment_version(local)  # also on a rank that holds nothing
    else:
        local = torch.empty_strided(
            layout.local_shape, layout.local_strides, dtype=dtype or x.dtype, device=x.device
        )
    pieces = layout.pieces(local)
    if not _drawn_by_position(pieces, local, layout.shape, fill):
        _draw_all(pieces, local, layout.shape, layout.order or range(x.ndim), fill)
    return from_layout(local, layout)


def _drawn_by_position(
    pieces: dict[Box, Tensor], like: Tensor, shape: Sequence[int], fill: Fill
) -> bool:
    """Fill the pieces from a counter-based stream, if the device and `fill` allow it."""
    if like.is_cpu or like.is_meta or 0 in shape:
        return False
    if (distribution := distribution_of(fill, like)) is None:
        return False
    # The key stays on the device, so the host does not wait, and a CUDA graph draws a new one at
    # each replay. Taking it from torch's generator is what makes seeds and saved states work.
    key = like.new_empty(2, dtype=torch.int64).random_(2**32, generator=distribution.generator)
    # Small steps save scratch memory. CUDA's kernel needs little, and there the launches cost more.
    step = min(max(like.numel() // 8, 2**24 if like.is_cuda else 2**16), 2**24)
    parts = (2,) if like.is_complex() else () if shape else (1,)
    for held, piece in pieces.items():
        box = Box(held.offsets + (0,) * len(parts), held.sizes + parts)
        piece = (torch.view_as_real(piece) if piece.is_complex() else piece).view(box.sizes)
        for block in _halved(box, step):
            values = _values(block, (*shape, *parts), key, distribution)
            block.of(piece, box.offsets).copy_(values)
    return True


def _halved(box: Box, most: int) -> Iterator[Box]:
    """Cut a box into boxes of at most so many elements."""
    if box.numel() <= most:
        yield from [box] if box.numel() else []
        return
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    offsets, sizes = list(box.offsets), list(box.sizes)
    for half in (box.sizes[dim] // 2, (box.sizes[dim] + 1) // 2):
        sizes[dim] = half
        yield from _halved(Box(tuple(offsets), tuple(sizes)), most)
        offsets[dim] += half


def _values(box: Box, shape: Sequence[int], key: Tensor, distribution: Distribution) -> Tensor:
    """The values in a box. Each row of the whole tensor, along its last dim, has its own stream."""
    rows = key.new_zeros(())
    for dim, (at, size) in enumerate(zip(box.offsets[:-1], box.sizes[:-1], strict=True)):
        stride = math.prod(shape[dim + 1 : -1])
        numbers = torch.arange(at * stride, (at + size) * stride, stride, device=key.device)
        rows = rows.unsqueeze(-1) + numbers
    start, size, per_word = box.offsets[-1], box.sizes[-1], 8 // distribution.bits.itemsize
    words = philox.words(key, rows, start // per_word, -(-(start + size) // per_word))
    bits = words.contiguous().view(-1).view(distribution.bits).view(*rows.shape, -1)
    return distribution.transform(bits.narrow(-1, start % per_word, size))


def _draw_all(
    pieces: dict[Box, Tensor], like: Tensor, shape: Sequence[int], order: Sequence[int], fill: Fill
) -> None:
    """Draw every value of the whole tensor, and put this rank's in its pieces."""
    # Dense kernels fill a tensor in memory order, so the dims are permuted into that order.
    shape = [shape[dim] for dim in order]
    held = {
        Box(tuple(box.offsets[d] for d in order), tuple(box.sizes[d] for d in order), 0): (
            piece.permute(*order) if shape else piece
        )
        for box, piece in pieces.items()
    }
    for start, values in _blocks(like, math.prod(shape), fill):
        for drawn in _boxes(start, start + len(values), shape):
            count = math.prod(drawn.sizes)
            part, values = values[:count].view(drawn.sizes), values[count:]
            for box, piece in held.items():
                if shared := box.overlap(drawn):
                    shared.of(piece, box.offsets).copy_(shared.of(part, drawn.offsets))


def _blocks(like: Tensor, total: int, fill: Fill) -> Iterator[tuple[int, Tensor]]:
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

"""Differentiable moves of local tensors between layouts. Callers have dispatch switched off.

The gradient of each move is another move, so gradients of any order follow. Their collectives are
the ops in `_collectives/ops.py`, which a compiler can record.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives import ops
from shardplug._collectives.group import Group
from shardplug._layout import transfer
from shardplug._layout.caches import cached
from shardplug._layout.layout import Layout, dense_strides

_Function = Callable[[Tensor], Tensor]


class Move(torch.autograd.Function):
    """One move in the autograd graph. `forward` must not return its argument or a view of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Function, backward: _Function) -> Tensor:
        ctx.move_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with _torch.as_local():
            return ctx.move_gradient(grad), None, None


class _DependOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.zeros = [other.new_zeros(()).expand(other.shape) for other in others]
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *ctx.zeros


def depend_on(x: Tensor, others: list[Tensor]) -> Tensor:
    """An alias of `x` whose backward pass reaches each of the others, if only with zeros."""
    if not x.requires_grad or any(x is other for other in others):
        return x
    return _DependOn.apply(x, *(other for other in others if other.requires_grad))


def refuse_transforms() -> None:
    """Moves carry no tangents and no batch dims, and must not drop them silently."""
    if _torch.in_transform():
        raise NotImplementedError(
            "forward-mode autograd and torch.func transforms do not work on sharded tensors"
        )


def move(x: Tensor, group: Group, forward: _Function, backward: _Function) -> Tensor:
    """`forward(x)`, as one node of the graph, whose gradient is `backward(grad)`."""
    refuse_transforms()
    if _torch.mode_may_replay():
        with _torch.without_dispatch_modes():  # the mode must not keep buffers that a move writes
            return move(x, group, forward, backward)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    out = Move.apply(x, forward, backward)
    if (node := out.grad_fn) is not None:
        node.shardplug_group = group  # so that an error in the backward pass reaches this group
    return out


def _spot_checked(grad: Tensor, group: Group) -> Tensor:
    """Show the spot checks the gradient of a plain tensor, which must be the same on every rank."""
    if group.spot_checks:
        group.spot_checks.gradient(grad)
    return grad


def sum_gradient(x: Tensor, group: Group) -> Tensor:
    """An alias of a plain tensor, for work that differs by rank. Its gradient is all-reduced."""
    return move(x, group, Tensor.detach, lambda grad: all_reduce(grad, group))


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' terms, as a new tensor."""
    return move(
        x,
        group,
        lambda x: ops.all_reduce(x, group.name),
        lambda grad: sum_gradient(_spot_checked(grad, group), group),
    )


def mark_partial(x: Tensor, group: Group) -> Tensor:
    """Record an all-reduce in the graph, but leave the data to be summed later, in place."""
    return move(
        x, group, Tensor.detach, lambda grad: sum_gradient(_spot_checked(grad, group), group)
    )


def to_partial(x: Tensor, group: Group) -> Tensor:
    """Terms that sum to a plain tensor: itself on the first rank, and zeros on the others."""
    return move(
        x,
        group,
        torch.zeros_like if group.rank else Tensor.clone,
        lambda grad: move(grad, group, Tensor.detach, lambda second: to_partial(second, group)),
    )


def take_local(x: Tensor, layout: Layout) -> Tensor:
    """A copy of this rank's part of a plain tensor."""

    def forward(whole: Tensor) -> Tensor:
        local = _new_local(whole, layout)
        for box, piece in layout.pieces(local).items():
            piece.copy_(box.of(whole))
        return local

    return move(x, layout.group, forward, lambda grad: all_gather(grad, layout))


def all_gather(x: Tensor, layout: Layout) -> Tensor:
    """The whole tensor, on every rank."""

    def forward(local: Tensor) -> Tensor:
        sizes = list(_sizes(layout))
        flat = layout.group.all_gather(local, sizes)
        if layout.split and not layout.order and _in_rank_order(layout):
            return flat.view(layout.shape).detach()
        whole = local.new_empty_strided(layout.shape, dense_strides(layout.shape, layout.order))
        for rank, part in enumerate(flat.split(sizes)):
            for box, piece in layout.pieces(part.view(layout.shape_on(rank)), rank).items():
                box.of(whole).copy_(piece)
        return whole

    group = layout.group
    return move(x, group, forward, lambda grad: take_local(_spot_checked(grad, group), layout))


def gather_for_work(x: Tensor, layout: Layout) -> Tensor:
    """`all_gather` for work that differs by rank. Its gradient is reduce-scattered."""
    return move(
        x,
        layout.group,
        lambda local: all_gather(local, layout),
        lambda grad: reduce_scatter(mark_partial(grad, layout.group), layout),
    )


def reduce_scatter(x: Tensor, layout: Layout) -> Tensor:
    """This rank's part of the sum of the ranks' terms. The rest of the sum is never formed."""

    def forward(term: Tensor) -> Tensor:
        if layout.split and not layout.order and _in_rank_order(layout):
            flat = layout.group.reduce_scatter(term, list(_sizes(layout)))
            return flat.view(layout.local_shape).detach()
        parts = [box.of(term).flatten() for held in layout.boxes_by_rank for box in held]
        terms = torch.cat(parts or [term.flatten()])
        flat = layout.group.reduce_scatter(terms, list(_sizes(layout)))
        local = _new_local(term, layout)
        _unpack(flat, list(layout.pieces(local).values()))
        return local

    return move(x, layout.group, forward, lambda grad: all_gather(grad, layout))


def redistribute(x: Tensor, source: Layout, target: Layout) -> Tensor:
    """A copy in another layout. Only the pieces that change owner are sent."""
    group = source.group

    def forward(old: Tensor) -> Tensor:
        new = _new_local(old, target)
        kept, sent, sizes = _views(old, source, target)
        homes, arriving, out_sizes = _views(new, target, source)
        for home, piece in zip(homes, kept, strict=True):
            home.copy_(piece)
        if transfer.moved(source, target):
            flat = old.new_empty(sum(sizes))
            for slot, piece in zip(_slots(flat, sent), sent, strict=True):
                slot.copy_(piece)
            _unpack(group.all_to_all(flat, sizes, out_sizes), arriving)
        return new

    return move(x, group, forward, lambda grad: redistribute(grad, target, source))


def in_memory_order(local: Tensor, layout: Layout) -> Tensor:
    """`local`, or a copy if its memory is not in the order that a new tensor of `layout` has."""
    if layout.order is None:
        return local.contiguous()
    if local.stride() == layout.local_strides or local.permute(layout.order).is_contiguous():
        return local
    return _new_local(local, layout).copy_(local)


@cached
def _sizes(layout: Layout) -> tuple[int, ...]:
    """How many elements each rank holds."""
    return tuple(layout.shape_on(rank).numel() for rank in range(layout.group.size))


def _new_local(like: Tensor, layout: Layout) -> Tensor:
    return like.new_empty_strided(layout.local_shape, layout.local_strides)


def _in_rank_order(layout: Layout) -> bool:
    """Whether the ranks' local tensors, laid end to end, have the whole tensor's order."""
    owners = layout.split.owners if layout.split else ()
    return math.prod(layout.shape[: layout.dim]) == 1 and list(owners) == sorted(owners)


def _views(
    local: Tensor, own: Layout, other: Layout
) -> tuple[list[Tensor], list[Tensor], list[int]]:
    """The pieces of `local` that stay here under `other`, the rest, and the rest's size by rank."""
    blocks = own.pieces(local)
    home, away, sizes = list[Tensor](), list[Tensor](), [0] * own.group.size
    for part, block in transfer.pieces(own, other):
        view = part.of(blocks[block], block.offsets)
        if part.rank == own.group.rank:
            home.append(view)
        else:
            away.append(view)
            sizes[part.rank] += view.numel()
    return home, away, sizes


def _unpack(flat: Tensor, pieces: list[Tensor]) -> None:
    for piece, slot in zip(pieces, _slots(flat, pieces), strict=True):
        piece.copy_(slot)


def _slots(flat: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    """Views of a flat buffer, end to end, with the shapes of the pieces."""
    runs = flat.split([piece.numel() for piece in pieces]) if pieces else ()
    return [run.view(piece.shape) for run, piece in zip(runs, pieces, strict=True)]

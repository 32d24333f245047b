"""Differentiable moves of local tensors between layouts. Callers have dispatch switched off.

Each move names the move that is its gradient, so gradients of any order follow.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._layout import transfer
from shardplug._layout.caches import cached
from shardplug._layout.layout import Layout, dense_strides

Move = Callable[[Tensor], Tensor]


class Step(torch.autograd.Function):
    """One move in the autograd graph. `run` must not return its argument or a view of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Move, back: Move) -> Tensor:
        ctx.back = back
        return run(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with _torch.as_local():
            return ctx.back(grad), None, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.zeros = [other.new_zeros(()).expand(other.shape) for other in others]
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *ctx.zeros


def tie(x: Tensor, others: list[Tensor]) -> Tensor:
    """`x`, from which a gradient reaches each of the others, even if it is only zeros."""
    if not x.requires_grad or any(x is other for other in others):
        return x
    return _Tie.apply(x, *(other for other in others if other.requires_grad))


def refuse_transforms() -> None:
    """Moves carry no tangents and no batch dims, and must not drop them silently."""
    if _torch.transforming():
        raise NotImplementedError(
            "forward-mode autograd and torch.func transforms do not work on sharded tensors"
        )


def _step(x: Tensor, group: Group, run: Move, back: Move) -> Tensor:
    refuse_transforms()
    if _torch.watched():
        with _torch.unwatched():  # a move writes its buffers, which a mode must not keep
            return _step(x, group, run, back)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return run(x)
    out = Step.apply(x, run, back)
    if (node := out.grad_fn) is not None:
        node.shardplug_group = group  # so that an error in the backward pass reaches this group
    return out


def _checked(grad: Tensor, group: Group) -> Tensor:
    """The gradient of a plain value, which must be the same on every rank."""
    if group.spot_checks:
        group.spot_checks.gradient(grad)
    return grad


def enter(x: Tensor, group: Group) -> Tensor:
    """Hand a plain value to work that differs by rank, whose gradients must then be summed."""
    return _step(x, group, Tensor.detach, lambda grad: total(grad, group))


def total(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' terms, as a new tensor."""
    return _step(
        x,
        group,
        lambda x: group.all_reduce(x.clone(memory_format=torch.contiguous_format)),
        lambda grad: enter(_checked(grad, group), group),
    )


def pend(x: Tensor, group: Group) -> Tensor:
    """Mark a term of a sum. Taking the sum later changes the data, and not the graph."""
    return _step(x, group, Tensor.detach, lambda grad: enter(_checked(grad, group), group))


def as_term(x: Tensor, group: Group) -> Tensor:
    """Terms that sum to a plain value: itself on the first rank, and zeros on the others."""
    return _step(
        x,
        group,
        torch.zeros_like if group.rank else Tensor.clone,
        lambda grad: _step(grad, group, Tensor.detach, lambda second: as_term(second, group)),
    )


def cut(x: Tensor, layout: Layout) -> Tensor:
    """A copy of this rank's part of a plain value."""

    def run(whole: Tensor) -> Tensor:
        local = _new_local(whole, layout)
        for box, piece in layout.pieces(local).items():
            piece.copy_(box.of(whole))
        return local

    return _step(x, layout.group, run, lambda grad: gather(grad, layout))


def gather(x: Tensor, layout: Layout) -> Tensor:
    """The whole tensor, on every rank."""

    def run(local: Tensor) -> Tensor:
        sizes = list(_sizes(layout))
        flat = layout.group.all_gather(local, sizes)
        if layout.split and not layout.order and _in_rank_order(layout):
            return flat.view(layout.shape).detach()
        whole = local.new_empty_strided(layout.shape, dense_strides(layout.shape, layout.order))
        for rank, part in enumerate(flat.split(sizes)):
            for box, piece in layout.pieces(part.view(layout.shape_on(rank)), rank).items():
                box.of(whole).copy_(piece)
        return whole

    return _step(x, layout.group, run, lambda grad: cut(_checked(grad, layout.group), layout))


def scatter_sum(x: Tensor, layout: Layout) -> Tensor:
    """This rank's part of a pending sum, without the rest of it."""

    def run(term: Tensor) -> Tensor:
        parts = [box.of(term).flatten() for held in layout.boxes_by_rank for box in held]
        terms = torch.cat(parts or [term.flatten()])
        flat = layout.group.reduce_scatter(terms, list(_sizes(layout)))
        local = _new_local(term, layout)
        _unpack(flat, list(layout.pieces(local).values()))
        return local

    return _step(x, layout.group, run, lambda grad: gather(grad, layout))


def exchange(x: Tensor, source: Layout, target: Layout) -> Tensor:
    """A copy in another layout. Only the pieces that change owner are sent."""
    group = source.group

    def run(old: Tensor) -> Tensor:
        new = _new_local(old, target)
        kept, sent, sizes = _views(old, source, target)
        homes, arriving, out_sizes = _views(new, target, source)
        for home, piece in zip(homes, kept, strict=True):
            home.copy_(piece)
        if transfer.moved(source, target):
            flat = old.new_empty(sum(sizes))
            for run, piece in zip(flat.split([p.numel() for p in sent] or [0]), sent, strict=False):
                run.view(piece.shape).copy_(piece)
            _unpack(group.all_to_all(flat, sizes, out_sizes), arriving)
        return new

    return _step(x, group, run, lambda grad: exchange(grad, target, source))


def arranged(local: Tensor, layout: Layout) -> Tensor:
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
    """Whether the ranks' local tensors, end to end, are the whole."""
    owners = layout.split.owners if layout.split else ()
    return math.prod(layout.shape[: layout.dim]) == 1 and list(owners) == sorted(owners)


def _views(
    local: Tensor, own: Layout, other: Layout
) -> tuple[list[Tensor], list[Tensor], list[int]]:
    """The pieces of `local` that this rank also holds in `other`, the rest, and their sizes."""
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
    for piece, run in zip(pieces, flat.split([p.numel() for p in pieces] or [0]), strict=False):
        piece.copy_(run.view(piece.shape))

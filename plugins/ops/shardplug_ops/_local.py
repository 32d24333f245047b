"""Work on local tensors and their results, for ops that are written by hand."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardplug import Group, Layout, PartialTensor, from_layout, layout_of, rules, to_local


def viewed(x: Tensor) -> Tensor:
    """Turn a new result into a view, where the dense op gives one, as hooks and writes differ."""
    return x.view(x.shape)


def unviewed(x: Tensor) -> Tensor:
    """Make a view of a new tensor an ordinary tensor, for an op whose dense result is no view."""
    return from_layout(to_local(x, layout), layout) if (layout := layout_of(x)) else x.clone()


def from_owners(
    values: Tensor, held: Tensor, owners: Sequence[Group], layout: Layout | None
) -> Tensor:
    """A tensor of which each element comes from the one rank of `owners` where `held` is true.

    `layout` is how other axes cut it.
    """
    if values.dtype is torch.bool:
        return from_owners(values.to(torch.uint8), held, owners, layout).bool()
    # Adding -0.0 changes nothing, not even the sign of a zero.
    return PartialTensor.from_local(values.masked_fill(~held, -0.0), tuple(owners), layout)


def write_held(
    write: Callable[[Tensor, list[Tensor], Callable[[Tensor], Tensor]], object],
    local: Tensor,
    positions: dict[int, Tensor],
    held: Tensor,
    front: int,
) -> None:
    """Write to `local` in place at the `positions` of some dims, but only where `held` is true.

    `write(target, positions, chosen)` does the writing. It must pass its values through `chosen`.
    They have the dims of `held` from dim `front` on.
    """
    ndim, held = held.ndim, held.flatten()
    positions = {dim: index.flatten() for dim, index in positions.items()}

    def flat(values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:front], len(held), *values.shape[front + ndim :])

    if (readable := rules.is_readable(local)) or not all(local.shape[dim] for dim in positions):
        kept = held.nonzero().flatten() if readable else held[:0].long()
        moved = [index[kept] for index in positions.values()]
        write(local, moved, lambda values: flat(values).index_select(front, kept))
        return

    # To drop the other ranks' entries, the host would have to wait for their number. Instead they
    # all go to the first place, whose right value is found in a small tensor and then put back.
    def only(live: Tensor, values: Tensor) -> Tensor:
        # The rest must be finite, or their zero gradients could turn into NaN.
        values = flat(values)
        return values.where(
            live.view(len(live), *[1] * (values.ndim - front - 1)), values.new_ones(())
        )

    moved = [index % local.shape[dim] * held for dim, index in positions.items()]
    elsewhere = torch.stack(moved).any(0)
    first, dim = held & ~elsewhere, next(iter(positions))
    corner = tuple(slice(1 if each in positions else None) for each in range(local.ndim))
    small = with_extra_slice(local[corner], dim)
    write(small, [(~first).long(), *map(torch.zeros_like, moved[1:])], partial(only, first))
    write(local, moved, partial(only, elsewhere))
    # A new view, as autograd takes one from before `local` required a gradient for a leaf.
    local[corner].copy_(small.narrow(dim, 0, 1))


def cat_local(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat` of local tensors, which stays twice differentiable if one is empty.

    Torch gives an empty vector a constant gradient, so its rank would leave the second backward.
    """
    if all(part.ndim == 1 for part in parts):
        return torch.cat([part.unsqueeze(1) for part in parts]).squeeze(1)
    return torch.cat(list(parts), dim)


def with_extra_slice(local: Tensor, dim: int, fill: int = 0) -> Tensor:
    """Append one slice of `fill` to `local`, along `dim`."""
    shape = [*local.shape]
    shape[dim] = 1
    return cat_local([local, local.new_full(shape, fill)], dim)


def never_empty(local: Tensor, dim: int, fill: int = 0) -> Tensor:
    """`local`, with a slice of `fill` if it is empty along `dim`, which many kernels refuse."""
    return local if local.shape[dim] else with_extra_slice(local, dim, fill)


def trimmed(local: Tensor, layout: Layout | None) -> Tensor:
    """A result under `layout`, without the slices that `never_empty` added to an operand."""
    if layout is None or local.shape == layout.local_shape:
        return local
    return local[tuple(map(slice, layout.local_shape))].clone()

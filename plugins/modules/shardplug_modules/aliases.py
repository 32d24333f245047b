"""Finds different tensors in the same memory, which `load_state_dict(assign=True)` makes of ties.

Sharding one of them would silently end the tie, so it is refused.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn


def between(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each path in `theirs` to the path of a different tensor in `ours` that it overlaps."""
    our_paths, their_paths = ({id(x): path for path, x in each.items()} for each in (ours, theirs))
    return {
        their_paths[id(one)]: our_paths[id(other)]
        for pair in _overlapping([*ours.values(), *theirs.values()])
        for one, other in (pair, pair[::-1])
        if id(one) in their_paths and id(other) in our_paths
    }


def refuse(aliases: Mapping[str, str]) -> None:
    """Raise if there are any of these aliases, which are given as `between` returns them."""
    if aliases:
        other, path = min(aliases.items())
        raise ValueError(
            f"{path!r} and {other!r} share memory, which sharding would end. Tie them by "
            "assigning one to the other, or give one a clone"
        )


def _overlapping(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pairs of plain tensors that overlap, in one sweep over their addresses."""
    plain = {
        id(x): x
        for x in tensors
        if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    }
    earlier: list[tuple[Tensor, int]] = []  # each with the address at which it ends
    for x in sorted(plain.values(), key=Tensor.data_ptr):
        if x.numel() and (start := x.data_ptr()):
            earlier = [(other, end) for other, end in earlier if end > start]
            yield from ((other, x) for other, _ in earlier if other.device == x.device)
            span = 1 + sum((size - 1) * x.stride(dim) for dim, size in enumerate(x.shape))
            # Other tensors may lie in the gaps of a strided slice, so only its start counts.
            earlier.append((x, start + (span if span <= x.numel() else 1) * x.itemsize))

"""Different tensors in the same memory, as `load_state_dict(assign=True)` leaves tied weights.

Sharding one of them would silently end the tie, so it is refused.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from shardplug_modules import paths


def refuse(targets: Iterable[Tensor], tensors: Mapping[str, Tensor]) -> None:
    """Raise if one of `targets` shares memory with another of `tensors`, which has them all."""
    names = {id(x): path for path, x in paths.distinct(tensors).items()}
    wanted = set(map(id, targets))
    for one, other in _overlapping(tensors.values()):
        if id(one) in wanted or id(other) in wanted:
            raise error(names[id(other)], names[id(one)])


def between(inside: Mapping[str, Tensor], outside: Mapping[str, Tensor]) -> dict[str, str]:
    """The paths in `outside` that share memory with a different tensor inside, and its path."""
    inner = {id(x): path for path, x in inside.items()}
    outer = {id(x): path for path, x in outside.items()}
    return {
        outer[id(one)]: inner[id(other)]
        for pair in _overlapping([*inside.values(), *outside.values()])
        for one, other in (pair, pair[::-1])
        if id(one) in outer and id(other) in inner
    }


def error(path: str, other: str) -> ValueError:
    return ValueError(
        f"{path!r} and {other!r} share memory, which sharding would end. Tie them by "
        "assigning one to the other, or give one a clone"
    )


def _overlapping(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    plain = {
        id(x): x
        for x in tensors
        if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    }
    earlier: list[tuple[Tensor, int]] = []
    for x in sorted(plain.values(), key=Tensor.data_ptr):
        if x.numel() and (start := x.data_ptr()):
            earlier = [(other, end) for other, end in earlier if end > start]
            yield from ((other, x) for other, _ in earlier if other.device == x.device)
            earlier.append((x, start + _solid_length(x) * x.itemsize))


def _solid_length(x: Tensor) -> int:
    """How many elements of memory `x` is sure to cover. Others may lie in a slice's holes."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return extent if extent <= x.numel() else 1

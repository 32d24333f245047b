"""The description of shards that users write and read."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch

_T = TypeVar("_T")


class FrozenList(tuple[_T, ...]):
    """A tuple that also equals a list, since `torch.distributed._shard` has lists here."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(list(self))


class Placement(str):
    """A global rank and perhaps a device, from "rank:1/cuda:1", "rank:1" or 1."""

    __slots__ = ()

    def __new__(cls, value: object) -> Self:
        text = f"rank:{value}" if hasattr(value, "__index__") else str(value)
        if match := re.fullmatch(r"rank:([0-9]+)(?:/(.+))?", text):
            try:
                device = f"/{torch.device(match[2])}" if match[2] else ""
                return super().__new__(cls, f"rank:{int(match[1])}{device}")
            except RuntimeError:
                pass
        raise ValueError(
            f"bad placement {value!r}: write a rank and an optional device, "
            "as in 'rank:1/cuda:1', 'rank:1/cpu', 'rank:1' or 1"
        )

    def rank(self) -> int:
        """The rank in the default group."""
        return int(self.partition("/")[0].removeprefix("rank:"))

    def device(self) -> torch.device | None:
        """The device, or None if the shard stays on the device of the data it came from."""
        name = self.partition("/")[2]
        return torch.device(name) if name else None


@dataclass(frozen=True, init=False)
class ShardMetadata:
    """The offsets and sizes of one shard of a tensor, and the rank that holds it."""

    shard_offsets: Sequence[int]
    shard_sizes: Sequence[int]
    placement: Placement

    def __init__(
        self, shard_offsets: Iterable[int], shard_sizes: Iterable[int], placement: str | int
    ) -> None:
        object.__setattr__(self, "shard_offsets", FrozenList(map(operator.index, shard_offsets)))
        object.__setattr__(self, "shard_sizes", FrozenList(map(operator.index, shard_sizes)))
        object.__setattr__(self, "placement", Placement(placement))
        if len(self.shard_offsets) != len(self.shard_sizes):
            raise ValueError(f"{self} needs as many offsets as sizes")
        if any(n < 0 for n in (*self.shard_offsets, *self.shard_sizes)):
            raise ValueError(f"{self} has a negative offset or size")


@dataclass(frozen=True, eq=False)
class Shard:
    """One shard's data, with its metadata."""

    tensor: torch.Tensor
    metadata: ShardMetadata

    def __post_init__(self) -> None:
        if tuple(self.tensor.shape) != tuple(self.metadata.shard_sizes):
            raise ValueError(
                f"a tensor of shape {list(self.tensor.shape)} does not match {self.metadata}"
            )

    @classmethod
    def from_tensor_and_offsets(
        cls, tensor: torch.Tensor, shard_offsets: Iterable[int], rank: int
    ) -> Self:
        """Make a shard of `tensor`, placed on `rank` and on the device that the tensor is on."""
        placement = f"rank:{rank}/{tensor.device}"
        return cls(tensor, ShardMetadata(shard_offsets, tensor.shape, placement))


@dataclass(frozen=True)
class TensorProperties:
    """What all shards of a tensor have in common."""

    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    layout: torch.layout = torch.strided
    requires_grad: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    pin_memory: bool = False

    @classmethod
    def create_from_tensor(cls, tensor: torch.Tensor) -> Self:
        """The properties of `tensor`."""
        pinned = tensor.is_cpu and tensor.is_pinned()
        return cls(tensor.dtype, tensor.layout, tensor.requires_grad, pin_memory=pinned)


@dataclass(frozen=True)
class ShardedTensorMetadata:
    """All shards of a tensor, on all ranks."""

    shards_metadata: Sequence[ShardMetadata] = ()
    size: torch.Size = field(default_factory=torch.Size)
    tensor_properties: TensorProperties = field(default_factory=TensorProperties)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards_metadata", shard_list(self.shards_metadata))
        object.__setattr__(self, "size", torch.Size(self.size))


def shard_list(shards: Iterable[Any]) -> FrozenList[ShardMetadata]:
    """The shards as a frozen list. Raises unless each is a ShardMetadata."""
    frozen = FrozenList(shards)
    for index, shard in enumerate(frozen):
        if not isinstance(shard, ShardMetadata):
            raise TypeError(f"shard {index} must be a shardplug.ShardMetadata, not {shard!r}")
    return frozen

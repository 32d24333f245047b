"""Specs: recipes that turn a shape into shards."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import shardplug
from shardplug._layout.metadata import (
    FrozenList,
    Placement,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    shard_list,
)
from shardplug._layout.tiling import bounding_shape, check_tiling


class ShardingSpec(ABC):
    """Says how to cut a tensor. A subclass needs only `build_metadata`."""

    @abstractmethod
    def build_metadata(
        self, tensor_sizes: torch.Size, tensor_properties: TensorProperties
    ) -> ShardedTensorMetadata:
        """The shards of a tensor of this size. Every rank must give the same answer."""

    def shard(self, tensor: torch.Tensor, src_rank: int = 0, process_group: Any = None) -> Any:
        """Call `shard_tensor` with this spec."""
        return shardplug.shard_tensor(tensor, self, src_rank, process_group)


@dataclass(frozen=True, init=False)
class ChunkShardingSpec(ShardingSpec):
    """Cuts a dim as `torch.chunk` does, into one shard per placement. The last may be empty."""

    dim: int
    placements: Sequence[Placement]

    def __init__(self, dim: int, placements: Iterable[str | int]) -> None:
        if not isinstance(dim, int) or isinstance(dim, bool):
            raise ValueError(f"the sharding dim must be an integer, not {dim!r}")
        if isinstance(placements, str | int):
            raise ValueError(f"placements must be a list, such as [0, 1], not {placements!r}")
        object.__setattr__(self, "dim", dim)
        object.__setattr__(self, "placements", FrozenList(map(Placement, placements)))
        if not self.placements:
            raise ValueError("a ChunkShardingSpec needs at least one placement")

    def build_metadata(
        self, tensor_sizes: torch.Size, tensor_properties: TensorProperties
    ) -> ShardedTensorMetadata:
        shape = list(tensor_sizes)
        if not -len(shape) <= self.dim < len(shape):
            raise ValueError(f"Invalid sharding dim: {self.dim}, for a tensor of shape {shape}")
        length = shape[self.dim]
        step = -(-length // len(self.placements))
        shards = []
        for index, placement in enumerate(self.placements):
            offsets, sizes = [0] * len(shape), shape.copy()
            offsets[self.dim] = min(index * step, length)
            sizes[self.dim] = min(step, length - offsets[self.dim])
            shards.append(ShardMetadata(offsets, sizes, placement))
        return ShardedTensorMetadata(shards, torch.Size(shape), tensor_properties)


@dataclass(frozen=True)
class EnumerableShardingSpec(ShardingSpec):
    """Lists the shards one by one. They must cover the tensor exactly once."""

    shards: Sequence[ShardMetadata]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", shard_list(self.shards))
        check_tiling(self.shards, None)

    @property
    def shape(self) -> list[int]:
        """The smallest shape that holds all the shards."""
        return bounding_shape(self.shards)

    def build_metadata(
        self, tensor_sizes: torch.Size, tensor_properties: TensorProperties
    ) -> ShardedTensorMetadata:
        check_tiling(self.shards, tensor_sizes)
        return ShardedTensorMetadata(self.shards, tensor_sizes, tensor_properties)

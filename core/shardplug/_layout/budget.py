"""The ranks that a plan is for, and how full they are."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardplug._layout.metadata import ShardMetadata
from shardplug._layout.specs import EnumerableShardingSpec


@dataclass
class Budget:
    """What `auto_plan` tells a sharder. Each gets a copy of its own. The ranks may not exist."""

    ranks: tuple[int, ...]
    """The global ranks, as placements name them."""
    used: list[int]
    """The bytes that the rest of the model takes on each."""
    memory_per_rank: int | None = None
    tight: bool = False
    """The usual plan did not fit, so split whatever can be split, even if that is slower."""

    def deal(self, count: int, nbytes: int) -> list[int]:
        """How many of `count` units each rank gets, if each takes `nbytes`. Adds them to `used`.

        The shares differ by at most one, and the emptiest ranks get the larger ones.
        """
        share, extra = divmod(count, len(self.ranks))
        emptiest = sorted(range(len(self.ranks)), key=self.used.__getitem__)[:extra]
        shares = [share + (index in emptiest) for index in range(len(self.ranks))]
        self.used = [old + new * nbytes for old, new in zip(self.used, shares, strict=True)]
        return shares

    def spec(self, shape: Sequence[int], dim: int, sizes: Iterable[int]) -> EnumerableShardingSpec:
        """Cuts `dim` into runs of these sizes, which go to the ranks in turn, round after round."""
        shards, offsets, box = [], [0] * len(shape), list(shape)
        for size, rank in zip(sizes, itertools.cycle(self.ranks), strict=False):
            box[dim] = size
            if size or not shape[dim]:
                shards.append(ShardMetadata(offsets, box, rank))
            offsets[dim] += size
        return EnumerableShardingSpec(shards)

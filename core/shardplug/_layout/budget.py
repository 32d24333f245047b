"""The ranks that a plan is for, and the memory that is already used on each."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardplug._layout.metadata import ShardMetadata
from shardplug._layout.specs import EnumerableShardingSpec


@dataclass
class Budget:
    """The ranks and memory that a sharder may plan for. The ranks need not be running.

    `auto_plan` gives each sharder a Budget of its own, which the sharder may change.
    """

    ranks: tuple[int, ...]
    """The global ranks, as placements name them."""
    used: list[int]
    """The bytes that the rest of the model takes on each rank."""
    memory_per_rank: int | None = None
    tight: bool = False
    """If True, the usual plan did not fit, so split all that can be, even if that is slower."""
    portions: tuple[float, ...] | None = field(default=None, kw_only=True)
    """The fraction of each split that each rank should get, if the ranks are unequal."""
    example_inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = field(
        default=None, kw_only=True, compare=False
    )
    """The arguments and keywords of a call of the module, if the user gave one."""

    def deal(self, count: int, nbytes: int) -> list[int]:
        """How many of `count` units each rank gets, if each takes `nbytes`. Adds them to `used`.

        The shares follow `portions`, or else are even. A unit that is left over goes to the rank
        that would then finish first, or if the budget is `tight`, to the emptiest.
        """
        portions = self.portions or [1 / len(self.ranks)] * len(self.ranks)
        shares = [int(count * portion + 1e-9) for portion in portions]

        def turn(at: int) -> tuple[float, int]:
            time = (shares[at] + 1) / portions[at]
            return 0 if self.tight else time, self.used[at]

        for at in heapq.nsmallest(count - sum(shares), range(len(shares)), turn):
            shares[at] += 1
        self.used = [old + new * nbytes for old, new in zip(self.used, shares, strict=True)]
        return shares

    @staticmethod
    def grain(count: int, cuts: Iterable[tuple[Tensor, int, int]]) -> int:
        """How many of `count` units must be dealt together, for the tensors' `cut_multiples`.

        Each cut is a tensor, its dim, and how many places in that dim one unit has.
        """
        grain = 1
        for x, dim, width in cuts:
            multiple = getattr(x, "cut_multiples", [1] * x.ndim)[dim]
            grain = math.lcm(grain, multiple // math.gcd(multiple, width))
        return math.gcd(grain, count)

    def spec(self, shape: Sequence[int], dim: int, sizes: Iterable[int]) -> EnumerableShardingSpec:
        """A spec that cuts `dim` into runs of these sizes, and gives them out round-robin."""
        shards, offsets, box = [], [0] * len(shape), list(shape)
        for size, rank in zip(sizes, itertools.cycle(self.ranks), strict=False):
            box[dim] = size
            if size or not shape[dim]:
                shards.append(ShardMetadata(offsets, box, rank))
            offsets[dim] += size
        return EnumerableShardingSpec(shards)

"""The sets of ranks on which sharders and transports are tried."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from shardplug_testing._pool import RankPool
from shardplug_testing._report import name_ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """All the ranks of a pool, or a subgroup of them."""

    pool: RankPool
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        if len(self.ranks) < self.pool.world_size:
            return f"a subgroup with {name_ranks(self.ranks)} of {self.pool.world_size}"
        return f"{len(self.ranks)} rank{'s' * (len(self.ranks) > 1)}"

    @property
    def devices(self) -> list[str]:
        """Where to try tensors: on the CPU, and then on the pool's accelerator if it has one."""
        return list(dict.fromkeys(["cpu", self.pool.device]))

    def run(self, function: Callable[..., T], *args: Any) -> list[T]:
        """Each member's `function(process_group, *args)`. Raises `RankError` as a pool does."""
        results = self.pool.run(_as_member, self.ranks, function, *args)
        return [results[rank] for rank in self.ranks]


def teams(pools: Mapping[int, RankPool]) -> list[Team]:
    """Each pool whole, and then the largest without its rank 0.

    That subgroup exposes code that assumes the default process group, or global rank numbers.
    """
    found = [Team(pool, tuple(range(size))) for size, pool in pools.items()]
    if (most := max(pools)) > 2:
        found.append(Team(pools[most], tuple(range(1, most))))
    return found


def _as_member(ranks: tuple[int, ...], function: Callable[..., Any], *args: Any) -> Any:
    process_group = _process_group(ranks)  # the ranks outside it must take part in making it
    with warnings.catch_warnings(action="ignore"):
        return function(process_group, *args) if dist.get_rank() in ranks else None


@functools.cache
def _process_group(ranks: tuple[int, ...]) -> Any:
    return dist.group.WORLD if len(ranks) == dist.get_world_size() else dist.new_group(list(ranks))

"""What the bundled sharders share: each only says which dims to cut together."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

import shardplug
from shardplug import Budget, ShardingPlan, ShardingSpec


class Block(NamedTuple):
    """Parameters that are cut together, in `units` such as heads or hidden features."""

    units: int
    members: dict[str, tuple[int, int]]
    """By path: the dim to cut, and how many projections lie end to end in it."""


class BlockSharder(shardplug.Sharder):
    """A sharder that deals the units of each of its blocks to the ranks, by their portions."""

    # Below the default, so that any other plugin is asked first.
    priority = -100

    @abstractmethod
    def blocks(self, module: nn.Module) -> Iterator[Block]:
        """What to cut in `module`. A member that it lacks, such as a bias, is skipped."""

    def propose(self, module: nn.Module, budget: Budget) -> ShardingPlan | None:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        specs: dict[str, ShardingSpec] = {}
        seen: set[int] = set()
        for units, members in self.blocks(module):
            found = {path: parameters[path] for path in members if path in parameters}
            # A weight that is computed, as by weight_norm, is no parameter.
            computed = any(path.endswith("weight") for path in members.keys() - found.keys())
            if computed or not units:
                continue
            size = sum(x.numel() * x.itemsize for x in found.values())  # sparse ones lack nbytes
            cuts = [(x, *members[path]) for path, x in found.items()]
            units //= budget.grain(units, ((x, d, x.shape[d] // (n * units)) for x, d, n in cuts))
            shares = budget.deal(units, size // units)
            for path, (x, dim, parts) in zip(found, cuts, strict=True):
                width = x.shape[dim] // (parts * units)
                if id(x) not in seen:
                    specs[path] = budget.spec(x.shape, dim, [n * width for n in shares] * parts)
                    seen.add(id(x))
        return ShardingPlan(specs) if specs else None

    def shard(self, module: nn.Module) -> nn.Module:
        ranks = tuple(shardplug.group_of(self.process_group).ranks)
        budget = Budget(ranks, [0] * len(ranks), tight=True)
        if not self.accepts(module) or (plan := self.propose(module, budget)) is None:
            raise ValueError(
                f"the sharder {self.name!r} finds nothing to split in a {type(module).__name__}. "
                "`shardplug list-sharders` says what each one is for"
            )
        return shardplug.shard_module(module, plan, self.src_rank, self.process_group)


def by_outputs(prefix: str, parts: int = 1) -> dict[str, tuple[int, int]]:
    """A Linear whose outputs are split."""
    return {f"{prefix}weight": (0, parts), f"{prefix}bias": (0, parts)}


def by_inputs(prefix: str) -> dict[str, tuple[int, int]]:
    """A Linear whose inputs are split. Its bias is added once, after the sum, and stays whole."""
    return {f"{prefix}weight": (1, 1)}

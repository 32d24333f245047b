"""Turns a survey into a plan: how many units of each block, such as heads, each rank gets."""

import heapq
import math

import torch
from torch import Tensor

from shardplug import Budget, EnumerableShardingSpec, ShardingPlan, ShardingSpec, ShardMetadata
from shardplug_transformers._survey import Block, Survey

# A rank may hold this much of the model beyond its even share before we pay to even it out.
_SLACK = 0.09
# Matrix kernels are fastest on sizes that are multiples of this.
_GRAIN = 16

#: Each block, with its number of units on each rank.
_Deal = list[tuple[Block, list[int]]]


def plan_for(survey: Survey, budget: Budget) -> ShardingPlan:
    """The fastest plan that keeps each rank near its share, and within the limit if it can."""
    count = len(budget.ranks)
    total = sum(x.nbytes for x in survey.parameters.values())
    room = total * (1 / count + _SLACK)
    if budget.tight and budget.memory_per_rank is not None:
        room = min(room, budget.memory_per_rank - max(budget.used) - survey.buffer_bytes)
    blocks, spare = list(survey.blocks), list(survey.spare)
    while True:
        deal, peak = _deal(survey, blocks, budget, level=False)
        if peak > room:
            deal, peak = _deal(survey, blocks, budget, level=True)
        if peak <= room or not spare or count == 1:
            break
        # Split the largest lone weights too, until that should be enough.
        saved = 0.0
        while spare and saved < peak - room:
            blocks.append(spare.pop(0))
            saved += _bytes(survey, blocks[-1]) * (1 - 1 / count)

    specs: dict[str, ShardingSpec] = {}
    for block, shares in deal:
        for path, (dim, units) in block.members.items():
            specs[path] = _spec(survey.parameters[path].shape, dim, units, shares, budget.ranks)
    ordered = {path: specs[path] for path in survey.parameters if path in specs}
    notes = {path: note for path, note in survey.notes.items() if path not in specs}
    return ShardingPlan(ordered, notes=notes)


def _bytes(survey: Survey, block: Block) -> int:
    return sum(survey.parameters[path].nbytes for path in block.members)


def _deal(survey: Survey, blocks: list[Block], budget: Budget, level: bool) -> tuple[_Deal, float]:
    """Each block's units on each rank, and the most bytes that a rank then has of the model.

    Shares are even, which is fastest. With `level`, a rank that has more of the large units, such
    as heads, gets fewer of the small ones.
    """
    count, deal = len(budget.ranks), []
    own = Budget(budget.ranks, list(budget.used))
    whole = sum(x.nbytes for x in survey.parameters.values())
    blocks = [block for block in blocks if block.units]  # an empty table has nothing to deal
    for block in sorted(blocks, key=lambda block: -_bytes(survey, block) / block.units):
        size = _bytes(survey, block)
        whole -= size
        grain = _GRAIN if block.units % _GRAIN == 0 and block.units >= 8 * _GRAIN * count else 1
        members = ((survey.parameters[path], dim) for path, (dim, _) in block.members.items())
        cuts = ((x, dim, x.shape[dim] // block.units) for x, dim in members)
        grain = math.lcm(grain, budget.grain(block.units, cuts))
        units = block.units // grain
        shares = (_fill if level else Budget.deal)(own, units, -(-size // units))
        deal.append((block, [share * grain for share in shares]))
    return deal, whole + max(new - old for new, old in zip(own.used, budget.used, strict=True))


def _fill(budget: Budget, units: int, nbytes: int) -> list[int]:
    """As `Budget.deal`, but each unit goes to the rank that is then the emptiest."""
    shares = [0] * len(budget.ranks)
    heap = sorted((used, index) for index, used in enumerate(budget.used))
    while units:
        step = max(1, units // (8 * len(shares)))
        used, index = heap[0]
        heapq.heapreplace(heap, (used + step * nbytes, index))
        budget.used[index] += step * nbytes
        shares[index] += step
        units -= step
    return shares


def _spec(
    shape: torch.Size, dim: int, units: Tensor, shares: list[int], ranks: tuple[int, ...]
) -> EnumerableShardingSpec:
    """Each rank in turn gets its share of the units. `units` has one for each place in `dim`."""
    ends = torch.tensor(shares).cumsum(0)
    owners = torch.bucketize(units.long(), ends, right=True)
    # Rows that all units need, in a fused weight whose other rows are split, are shared out.
    if common := int((units < 0).sum()):
        owners[units < 0] = torch.arange(common) * len(ranks) // common
    indices, sizes = owners.unique_consecutive(return_counts=True)
    shards, offsets, box = [], [0] * len(shape), list(shape)
    for index, size in zip(indices.tolist(), sizes.tolist(), strict=True):
        box[dim] = size
        shards.append(ShardMetadata(offsets, box, ranks[index]))
        offsets[dim] += size
    return EnumerableShardingSpec(shards)

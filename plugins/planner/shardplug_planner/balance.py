"""Turns a survey into a plan: how many units of each block, such as heads, each rank gets."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardplug import Budget, EnumerableShardingSpec, ShardingPlan, ShardingSpec, ShardMetadata
from shardplug_planner.blocks import Block
from shardplug_planner.knapsack import Offer, cheapest
from shardplug_planner.survey import Survey

# A rank may hold this much of the model beyond its even share before we pay to even it out.
_SLACK = 0.09
# Matrix kernels are fastest on sizes that are multiples of this.
_GRAIN = 16

#: Each block, with its number of units on each rank.
_Deal = list[tuple[Block, list[int]]]


def plan_for(survey: Survey, budget: Budget) -> ShardingPlan:
    """The plan that sends least while each rank stays near its share, and within the limit.

    Every block is split, since that divides the work. Optional cuts are made only to save memory.
    """
    count = len(budget.ranks)
    total = sum(map(_nbytes, survey.parameters.values()))
    portions = budget.portions or [1 / count] * count
    room = [total * (portion + _SLACK) for portion in portions]
    fullness = [used - own for used, own in zip(budget.used, room, strict=True)]
    if budget.tight and budget.memory_per_rank is not None:
        free = (budget.memory_per_rank - used - survey.buffer_bytes for used in budget.used)
        room = list(map(min, room, free))
        fullness = [-own for own in room]
    offers, chosen = _offers(survey), Offer(0, 0)
    while True:
        for levels in (None, fullness):
            deal, held = _deal(survey, [*survey.blocks, *chosen.cuts], budget, levels)
            over = [new - own for new, own in zip(held, room, strict=True)]
            if max(over) <= 0:
                break
        if max(over) <= 0 or count == 1:
            break
        # Splitting a weight saves each rank the other ranks' portions of it.
        needed = max(own / max(1 - part, 1e-9) for own, part in zip(over, portions, strict=True))
        last, chosen = chosen, cheapest(offers, chosen.saves + math.ceil(needed))
        if chosen.saves == last.saves:  # nothing is left to split
            break

    specs: dict[str, ShardingSpec] = {}
    for block, shares in deal:
        for path, (dim, units) in block.members.items():
            specs[path] = _spec(survey.parameters[path].shape, dim, units, shares, budget.ranks)
    ordered = {path: specs[path] for path in survey.parameters if path in specs}
    notes = {path: note for path, note in survey.notes.items() if path not in specs}
    gathered = {path: None for block, _ in deal for path in block.gathered}
    return ShardingPlan(ordered, gathered or None, notes=notes)


def _nbytes(x: Tensor) -> int:
    return x.numel() * x.itemsize  # sparse ones lack nbytes


def _bytes(survey: Survey, block: Block) -> int:
    return sum(_nbytes(survey.parameters[path]) for path in block.members)


def _offers(survey: Survey) -> list[list[list[Offer]]]:
    """The optional cuts, with the bytes that each would spread over the ranks."""
    return [
        [[Offer(sent, _bytes(survey, cut), (cut,)) for cut, sent in cuts] for cuts in rivals]
        for rivals in survey.optional
    ]


def _deal(
    survey: Survey, blocks: list[Block], budget: Budget, levels: Sequence[float] | None
) -> tuple[_Deal, list[int]]:
    """Each block's units on each rank, and the bytes that each rank then has of the model.

    Shares follow the ranks' portions, which is fastest. With `levels`, which say how full each rank
    is, a rank that has more of the large units, such as heads, gets fewer of the small ones.
    """
    count, deal = len(budget.ranks), []
    start = budget.used if levels is None else list(map(round, levels))
    own = replace(budget, used=list(start))
    whole = sum(map(_nbytes, survey.parameters.values()))
    blocks = [block for block in blocks if block.units]  # an empty table has nothing to deal
    for block in sorted(blocks, key=lambda block: -_bytes(survey, block) / block.units):
        size = _bytes(survey, block)
        whole -= size
        grain = _GRAIN if block.units % _GRAIN == 0 and block.units >= 8 * _GRAIN * count else 1
        members = ((survey.parameters[path], dim) for path, (dim, _) in block.members.items())
        cuts = ((x, dim, x.shape[dim] // block.units) for x, dim in members)
        grain = math.lcm(grain, budget.grain(block.units, cuts))
        units = block.units // grain
        shares = (Budget.deal if levels is None else _fill)(own, units, -(-size // units))
        deal.append((block, [share * grain for share in shares]))
    return deal, [whole + new - old for new, old in zip(own.used, start, strict=True)]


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

"""Chains of views on three axes, played for each of twelve ranks in one process."""

import itertools
import math
import random

import pytest
import torch
from tests.mesh.test_layouts import part_of

from shardplug import Layout, Ranks, Split, rules
from shardplug_ops import reshapes, slicing, views

SIZES = (2, 3, 2)
RANKS = [
    [Ranks(range(size), rank) for size, rank in zip(SIZES, place, strict=True)]
    for place in itertools.product(*map(range, SIZES))
]


def some_runs(rng, length, size):
    if rng.random() < 0.5:
        return Split.even(length, Ranks(range(size))).runs()
    edges = sorted([0, length, *(rng.randint(0, length) for _ in range(rng.randrange(4)))])
    return [(stop - start, rng.randrange(size)) for start, stop in itertools.pairwise(edges)]


def some_view(rng, x):
    """A planner, its op, and the op's other arguments."""
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size = x.shape[dim]
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
    part = slice(rng.randint(0, size // 2), rng.choice([None, None, -1]), rng.randint(1, 3))
    return rng.choice(
        [
            (reshapes._reshape, torch.flatten, min(dim, other), max(dim, other)),
            (reshapes._reshape, torch.unflatten, dim, (factor, size // factor)),
            (reshapes._unsqueeze, torch.unsqueeze, dim),
            (views._permute, torch.transpose, dim, other),
            (views._diagonal, torch.diagonal, rng.randint(-1, 1), dim, other),
            (slice_plan, torch.Tensor.__getitem__, (*[slice(None)] * dim, part)),
        ]
    )


def slice_plan(op, layout, index):
    return slicing.slice_plan(layout, index)


@pytest.mark.parametrize("seed", range(6))
def test_every_rank_takes_a_true_view_of_its_part_or_none_does(seed):
    rng, taken = random.Random(seed), 0
    for _ in range(20):
        shape = [rng.choice([1, 2, 4, 6, 12]) for _ in range(3)]
        dense = torch.arange(math.prod(shape)).view(shape)
        cuts = [(d := rng.randrange(3), some_runs(rng, shape[d], size)) for size in SIZES]
        layouts = [
            Layout.from_cuts(
                shape, [(d, Split(runs, axis)) for (d, runs), axis in zip(cuts, axes, strict=True)]
            )
            for axes in RANKS
        ]
        parts = [part_of(dense, layout) for layout in layouts]
        for _ in range(5):
            planner, op, *args = some_view(rng, dense)
            if op is torch.diagonal and args[1] == args[2]:
                continue
            plans = [planner(op, layout, *args) for layout in layouts]
            (is_view,) = {type(plan) is rules.View for plan in plans}
            if is_view:
                dense, taken = op(dense, *args), taken + 1
                layouts = [plan._result_layout for plan in plans]
                parts = [plan._call_op([x], {}) for plan, x in zip(plans, parts, strict=True)]
                for local, layout in zip(parts, layouts, strict=True):
                    assert torch.equal(local, part_of(dense, layout))
    assert taken > 20

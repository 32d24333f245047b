"""Reductions, look-ups and losses on many cuts of a mesh, and on three axes."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import Layout, Split, collectives, count_collectives, full_tensor
from shardplug.testing import assert_equals_dense

pytestmark = pytest.mark.filterwarnings("error::shardplug.errors.FallbackWarning")

REDUCTIONS = {
    "sums": lambda x: (x.sum((0, 2)), x.nanmean(1), (x > 0).sum(0), x.prod(2), x.var((1, 2))),
    "norms": lambda x: tuple(x.norm(order, (0, 1)) for order in (1, 2, math.inf)),
    "extremes": lambda x: (x.amin((0, 2)), x.max(1), x.argmax(), x.argmin(2), x.all(1), x.max()),
    "scans": lambda x: (x.cumsum(0), x.cumprod(1), x.softmax(2), x.logsumexp((0, 1))),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_with_ties_and_zeros(name, dtype):
    x = torch.randint(-2, 3, (3, 5, 2)).to(dtype)
    assert_equals_dense(REDUCTIONS[name], x, mesh=(2, 2), limit=12)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_look_ups(dtype):
    def look_up(ids, table, scales):
        return (
            F.embedding(ids, table, padding_idx=1),
            F.embedding(ids[1, 2], table),
            F.embedding_bag(ids, table, padding_idx=1),
            F.embedding_bag(ids, table, mode="sum", per_sample_weights=scales),
            F.embedding_bag(ids.flatten(), table, torch.tensor([0, 0, 5]), mode="max"),
        )

    table, scales = (torch.randint(-2, 3, shape).to(dtype) for shape in [(5, 3), (3, 4)])
    assert_equals_dense(look_up, torch.randint(5, (3, 4)), table, scales, mesh=(2, 2), limit=20)


@pytest.mark.ranks(8)
def test_a_language_models_two_ends_on_three_axes():
    tensor, rest = collectives.grid(shardplug.group_of(), 4, 2)
    context, data = collectives.grid(rest, 2, 2)

    def cut(x, *axes):
        cuts = [(dim, Split.even(x.shape[dim], axis)) for dim, axis in enumerate(axes)]
        return shardplug.reshard(x, Layout.from_cuts(x.shape, cuts))

    def step(ids, labels, table):
        scores = F.linear(F.rms_norm(F.embedding(ids, table.requires_grad_()), [4]), table)
        loss = F.cross_entropy(scores.flatten(0, 1), labels.flatten())
        loss.backward()
        flat = scores.detach().flatten(0, 1)
        return [loss, table.grad, scores.argmax(), scores.argmax(2), flat.cumsum(0), flat.amax(0)]

    ids, table = torch.randint(1001, (3, 5)), torch.randn(1001, 4, dtype=torch.float64)
    labels = ids.roll(1).masked_fill(torch.arange(5) < 3, -100)  # some ranks have no token to count
    own = cut(ids, data, context), cut(labels, data, context), cut(table, tensor)
    found = step(*own)
    torch.testing.assert_close(list(map(full_tensor, found)), step(ids, labels, table))

    scores = cut(torch.randn(3, 5, 1001), data, context, tensor).flatten(0, 1)
    with count_collectives() as count:
        F.cross_entropy(scores, own[1].flatten())
    assert count.bytes < 200

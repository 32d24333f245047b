"""Ops that mixtures of experts and sampling need."""

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug.testing import assert_equals_dense


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm(transposed):
    offsets = torch.tensor([2, 2, 5], dtype=torch.int32)

    def product(rows, experts):
        return F.grouped_mm(rows, experts.mT if transposed else experts, offs=offsets)

    assert_equals_dense(product, torch.randn(5, 12), torch.randn(3, 12, 12))


@pytest.mark.ranks(3)
def test_glu():
    assert_equals_dense(F.glu, torch.randn(3, 8))


@pytest.mark.ranks(3)
def test_multinomial_gives_every_rank_the_same_draw():
    assert_equals_dense(lambda x: x.multinomial(2), torch.rand(3, 7), gradients=False, limit=6)
    weights = shardplug.ones(shardplug.ChunkShardingSpec(0, range(3)), 1000)
    torch.manual_seed(torch.distributed.get_rank())
    first, *others = shardplug.group_of().exchange(torch.multinomial(weights, 4).tolist())
    assert others == [first, first]

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, full_tensor
from shardplug.testing import assert_equals_dense

DRAWS = {
    "uniform_": lambda x: x.uniform_(-1, 2),
    "normal_": lambda x: x.normal_(1, 2),
    "normal_, transposed": lambda x: torch.randn_like(x).mT + torch.rand_like(x.mT),
    "bernoulli": lambda x: (torch.bernoulli(x.sigmoid()), x.bernoulli(0.2), x.bernoulli_()),
    "others": lambda x: [x.clone().exponential_(), x.clone().cauchy_(), x.clone().geometric_(0.3)],
    "integers": lambda x: (torch.randint_like(x, 3, 9), x.long().random_(5)),
    "normal": lambda x: torch.normal(x, x.abs()),
    "normal of two dtypes": lambda x: torch.normal(x, x.abs().double()).dtype,
    "kaiming": nn.init.kaiming_uniform_,
    "xavier": nn.init.xavier_normal_,
    "orthogonal": nn.init.orthogonal_,
    "constants": lambda x: (nn.init.constant_(x[0], 2).sum(), nn.init.eye_(x[1])),
}
DROPOUTS = [
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x.mT * 1, 0.3, inplace=True),
    lambda x: (F.dropout(x, 1), F.dropout(x, 0.5, training=False)),
    lambda x: F.dropout1d(x, 0.4),
    lambda x: (F.alpha_dropout(x, 0.3, True), F.feature_alpha_dropout(x, 0.3, True)),
]


def and_the_next_number(function):
    return lambda x: (function(x), torch.rand(()))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", DRAWS)
def test_fills_equal_dense(name):
    function = and_the_next_number(DRAWS[name])
    assert_equals_dense(function, torch.randn(3, 4, 5), gradients=False, limit=12)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_equals_dense(dropout):
    assert_equals_dense(and_the_next_number(dropout), torch.randn(3, 4, 5), limit=12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fill", ["uniform_", "normal_", "bernoulli_"])
def test_a_tensor_of_several_blocks_equals_dense(fill):
    shape, spec = (7, 300, 1001), ChunkShardingSpec(1, [0, 1, 0])
    assert_equals_dense(
        lambda x: getattr(x, fill)(), torch.zeros(shape), specs=[[spec]], gradients=False
    )


@pytest.mark.ranks(1, 2, 3)
def test_factories_draw_from_the_first_ranks_generator(world_size):
    torch.manual_seed(0)
    expected = torch.rand(4, 6), torch.randn(4, 6), torch.rand(())
    torch.manual_seed(torch.distributed.get_rank())
    spec = ChunkShardingSpec(1, range(world_size))
    drawn = full_tensor(shardplug.rand(spec, 4, 6)), full_tensor(shardplug.randn(spec, (4, 6)))
    torch.testing.assert_close((*drawn, torch.rand(())), expected)


@pytest.mark.ranks(3)
def test_a_truncated_normal_does_not_depend_on_the_layout():
    values = []
    for spec in (ChunkShardingSpec(0, [0]), ChunkShardingSpec(1, [2, 0, 1])):
        torch.manual_seed(1)
        values.append(full_tensor(nn.init.trunc_normal_(shardplug.empty(spec, 9, 7), a=-1, b=1)))
    assert torch.equal(*values)
    assert values[0].abs().max() <= 1
    assert values[0].unique().numel() == 63


@pytest.mark.ranks(2)
def test_initialising_makes_no_second_copy_of_a_shard():
    x = shardplug.empty(ChunkShardingSpec(0, [0, 1]), 16, 2**19, requires_grad=True)
    torch.manual_seed(0)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        assert nn.init.uniform_(x) is x
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < x.local_tensor().nbytes
    torch.manual_seed(0)
    assert torch.equal(full_tensor(x), torch.rand(x.shape))

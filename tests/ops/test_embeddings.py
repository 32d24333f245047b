import math

import pytest
import torch
import torch.nn.functional as F

import shardplug
from shardplug import ChunkShardingSpec, from_local, shard_tensor
from shardplug.errors import MismatchError
from shardplug.testing import assert_collectives, assert_equals_dense

IDS = torch.tensor([4, 0, 2, 2, 1, 4, 2, 3])
OFFSETS = torch.tensor([0, 0, 2, 4, 7, 8])  # with empty bags, and a bag of only row 2


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("options", [{}, {"padding_idx": -3}, {"scale_grad_by_freq": True}])
def test_embedding(options):
    assert_equals_dense(
        lambda ids, table: F.embedding(ids, table, **options), IDS.view(2, 4), torch.randn(5, 3)
    )


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
def test_embedding_bag(mode, options):
    # Small integers, so that `max` meets ties between rows.
    table = torch.randint(-2, 1, (5, 3)).float()
    assert_equals_dense(lambda w: F.embedding_bag(IDS, w, OFFSETS, mode=mode, **options), table)
    assert_equals_dense(
        lambda ids, w: F.embedding_bag(ids, w, mode=mode, **options),
        IDS.view(4, 2).int(),
        table,
        limit=12,
    )


@pytest.mark.ranks(1, 3)
def test_weights_for_each_sample():
    def pool(ids, table, scales, offsets=None):
        return F.embedding_bag(
            ids, table, offsets, mode="sum", per_sample_weights=scales, padding_idx=1
        )

    assert_equals_dense(pool, IDS, torch.randn(5, 3), torch.randn(8), OFFSETS)
    assert_equals_dense(pool, IDS.view(4, 2), torch.randn(5, 3), torch.randn(4, 2))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_max_norm_shrinks_the_rows_that_are_used(look_up):
    assert_equals_dense(
        lambda ids, table: look_up(ids, table, max_norm=1), IDS[:4].view(2, 2), torch.randn(5, 3)
    )


@pytest.mark.ranks(2)
def test_max_pooling_treats_nan_as_dense_does():
    table = torch.tensor([[math.nan, 1], [2, -math.inf], [3, math.nan]])
    ids = torch.tensor([[0, 2], [2, 0], [1, 1], [1, 2]])
    assert_equals_dense(lambda w: F.embedding_bag(ids, w, mode="max"), table)


@pytest.mark.ranks(2)
def test_known_values():
    rank, rows = torch.distributed.get_rank(), ChunkShardingSpec(0, [0, 1])
    table = shard_tensor(torch.tensor([[1.0], [2], [3], [9]]), rows)
    with assert_collectives(all_reduce=1):
        assert F.embedding_bag(torch.tensor([[0, 1, 3]]), table).item() == 4
    ids = from_local(torch.ones(3 * rank, 2, dtype=torch.int64), 0)
    pooled = F.embedding_bag(ids, shardplug.ones(rows, 4, 2), mode="sum")
    assert pooled.local_tensor().tolist() == [[2, 2]] * 3 * rank


@pytest.mark.ranks(2)
def test_the_padding_row_is_zero_after_a_reset():
    module = torch.nn.Embedding(5, 2, padding_idx=3)
    module.weight = torch.nn.Parameter(shardplug.ones(ChunkShardingSpec(0, [0, 1]), 5, 2))
    module.reset_parameters()
    assert (module.weight == 0).all(1).tolist() == [False, False, False, True, False]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_bad_ids_raise_on_every_rank(look_up, dim):
    rank = torch.distributed.get_rank()
    table = shardplug.ones(ChunkShardingSpec(dim, [0, 1]), 4, 2)
    for ids in (
        torch.tensor([[4]]),
        torch.tensor([[-1]]),
        from_local(torch.tensor([[4 * rank]]), 0),
    ):
        with pytest.raises(IndexError, match="out of range"):
            look_up(ids, table)
    with pytest.raises(MismatchError, match="from_local"):
        look_up(torch.tensor([[rank]]), table)
    with pytest.raises(RuntimeError, match="offsets"):
        F.embedding_bag(IDS % 4, table, torch.tensor([0, 5, 2]))
    assert look_up(torch.tensor([[3]]), table).sum() == 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_sparse_gradients_keep_their_values(look_up):
    assert_equals_dense(
        lambda ids, table: look_up(ids, table, sparse=True, padding_idx=1),
        IDS.view(4, 2),
        torch.randn(5, 3),
        limit=12,
    )


@pytest.mark.ranks(2)
def test_a_zero_keeps_its_sign():
    assert_equals_dense(lambda table: F.embedding(IDS, table).signbit(), -torch.zeros(5, 2))


@pytest.mark.ranks(3)
def test_second_gradients_where_a_rank_looks_nothing_up():
    def gradient(ids, table):
        return torch.autograd.grad(F.embedding(ids, table).sin().sum(), table, create_graph=True)

    spec = ChunkShardingSpec(0, range(3))
    specs = [(None, spec), (spec, None), (spec, spec)]
    assert_equals_dense(gradient, torch.tensor([0, 3]), torch.randn(4, 2), specs=specs)

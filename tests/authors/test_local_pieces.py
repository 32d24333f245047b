"""Sharded tensors from the pieces that ranks hold, in each way that `_shard` can make them."""

import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, same
from tests.sharding.helpers import chunks

import shardplug
from shardplug import (
    ChunkShardingSpec,
    Shard,
    ShardedTensorMetadata,
    TensorProperties,
    from_local,
    init_from_local_shards,
)
from shardplug.errors import MismatchError
from shardplug.testing import assert_collectives, sample_specs

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])
HALVES = ROWS.build_metadata((4, 2), TensorProperties())
SWAPPED = ChunkShardingSpec(0, [1, 0]).build_metadata((4, 2), TensorProperties())


def shards(tensor, *offsets):
    return [Shard.from_tensor_and_offsets(tensor, offsets or [0] * tensor.ndim, dist.get_rank())]


def half(rank, **options):
    return shards(torch.ones(2, 2, **options), 2 * rank, 0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shape", [(5, 4), (), (0, 2)])
def test_local_tensors_join_by_a_spec(shape):
    dense, weights = torch.randn(shape), torch.randn(shape)
    for name, spec in sample_specs(shape).items():
        piece = cut(dense, spec).local_tensor().clone().requires_grad_()
        with assert_collectives(0):
            x = from_local(piece if piece.numel() else torch.tensor([]).int(), spec, size=shape)
        assert x.sharding_spec() == spec
        assert x.tolist() == dense.tolist(), name
        if dense.numel():
            (x * weights).sum().backward()
        expected = cut(weights, spec).local_tensor()
        if piece.numel():
            assert x.local_tensor().data_ptr() == piece.data_ptr()
            assert torch.equal(piece.grad, expected), name


@pytest.mark.ranks(2)
def test_an_empty_piece_takes_the_device_of_the_others():
    for first, second in (("meta", "cpu"), ("cpu", "meta")):
        piece = torch.ones(0, device=second) if dist.get_rank() else torch.ones(2, device=first)
        assert from_local(piece, 0).device.type == first
        assert from_local(piece, ChunkShardingSpec(0, [0]), size=[2]).device.type == first


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shape", [(5, 4), (), (0, 2)])
def test_shards_join_by_their_metadata(shape):
    dense, weights = torch.randn(shape, dtype=torch.float64), torch.randn(shape).double()
    for name, spec in sample_specs(shape).items():
        source = cut(dense, spec).requires_grad_()
        mine = [Shard(s.tensor.clone().requires_grad_(), s.metadata) for s in source.local_shards()]
        for given in (None, spec):
            with assert_collectives(0):
                x = init_from_local_shards(mine[::-1], source.metadata(), sharding_spec=given)
            assert x.metadata() == source.metadata(), name
            assert same(x, dense), name
            (x * weights).sum().backward()
            assert same(x.grad, weights), name
        assert x.sharding_spec() == spec


@pytest.mark.ranks(2)
def test_with_metadata_one_digest_is_sent_and_a_shard_is_aliased(monkeypatch):
    mine = half(dist.get_rank())
    copied = init_from_local_shards(mine, 4, 2)
    monkeypatch.setattr(shardplug.Group, "exchange", None)
    init_from_local_shards(mine, HALVES).add_(1)
    assert mine[0].tensor.eq(2).all()
    assert copied.eq(1).all()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("size", [(None, None), (None, 2), ([None, 2],), (6, None), (None,)])
def test_a_size_of_none_joins_rows_in_rank_order(size):
    dense, rank = torch.randn(6, 2), dist.get_rank()
    for lengths in ([[1], [3], [2]], [[], [0, 4], [1, 1]]):
        rows = dense.split([n for each in lengths for n in each])
        own = rows[sum(map(len, lengths[:rank])) :][: len(lengths[rank])]
        x = init_from_local_shards([shards(part, 7 - rank, rank)[0] for part in own], *size)
        assert same(x, dense)
        assert [shard.tensor.tolist() for shard in x.local_shards()] == [p.tolist() for p in own]
    assert init_from_local_shards(shards(torch.ones(0, 0)), None, None).shape == (0, 0)


@pytest.mark.ranks(3)
def test_pieces_join_in_a_subgroup():
    pair, rank = dist.new_group([1, 2]), dist.get_rank()
    if rank:
        piece, spec = torch.tensor([rank]), chunks(0, [2, 1])
        x = from_local(piece, spec, pair, size=[2])
        y = init_from_local_shards(x.local_shards(), x.metadata(), process_group=pair)
        z = init_from_local_shards(shards(piece), None, process_group=pair)
        assert (x.tolist(), y.tolist(), z.tolist()) == ([2, 1], [2, 1], [1, 2])


ONES = torch.ones(2, 2)
GRAD = dataclasses.replace(HALVES, tensor_properties=TensorProperties(requires_grad=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: from_local(ONES, ROWS), TypeError, "the `size` of"),
        (lambda r: from_local(ONES, ROWS, size=[None, 2]), TypeError, "the `size` of"),
        (lambda r: init_from_local_shards(half(r), HALVES, None), TypeError, "by name"),
        (lambda r: from_local(ONES, 0, size=[4, 2]), TypeError, "either a dim"),
        (lambda r: from_local(ONES, [0, ROWS][r], size=[None, [4, 2]][r]), TypeError, "either"),
        (lambda r: from_local(ONES, ROWS, size=[3, 2]), ValueError, r"rank 1 .* shape \[1, 2\]"),
        (lambda r: from_local(ONES, chunks(0, [0]), size=[2, 2]), ValueError, r"shape \[0, 2\]"),
        (lambda r: from_local(ONES, chunks(0, [r, 1 - r]), size=[4, 2]), MismatchError, "shards"),
        (lambda r: from_local([ONES, ONES.int()][r], ROWS, size=[4, 2]), MismatchError, "dtype"),
        (lambda r: from_local(ONES.to(["cpu", "meta"][r]), 0), MismatchError, "1 has meta"),
        (lambda r: init_from_local_shards([], 4, 2), ValueError, "no rank has any"),
        (lambda r: init_from_local_shards(iter(half(r))), TypeError, "a list of"),
        (lambda r: init_from_local_shards(half(r), 2, None), ValueError, r"gives \[4, 2\], not"),
        (lambda r: init_from_local_shards(half(r), None, 2, 1), ValueError, "along dim 0"),
        (lambda r: init_from_local_shards(shards(ONES[0, 0]), None), ValueError, "lacks"),
        (lambda r: init_from_local_shards(shards(ONES[:, r:]), None, None), ValueError, "gap"),
        (lambda r: init_from_local_shards(half(r), [4, None][r], 2), MismatchError, "size"),
        (lambda r: init_from_local_shards(half(r), [HALVES, (4, 2)][r]), MismatchError, "dtype"),
        (
            lambda r: init_from_local_shards(shards(ONES.to_sparse() if r else ONES), None),
            ValueError,
            "not a torch.sparse_coo",
        ),
        (lambda r: init_from_local_shards(half(r)[:r], HALVES), ValueError, r"passed \[\]"),
        (lambda r: init_from_local_shards(half(r) * (r + 1), HALVES), ValueError, "gives rank 1"),
        (lambda r: init_from_local_shards(half(0), HALVES), ValueError, "gives rank 1"),
        (lambda r: init_from_local_shards(half(0), [HALVES, SWAPPED][r]), MismatchError, "shards"),
        (lambda r: init_from_local_shards(half(r, dtype=torch.int8), HALVES), ValueError, "dtype"),
        (lambda r: init_from_local_shards(half(r), GRAD), ValueError, "requires_grad=True"),
        (
            lambda r: init_from_local_shards(half(r, requires_grad=r > 0), [HALVES, GRAD][r]),
            MismatchError,
            "requires_grad",
        ),
        (lambda r: init_from_local_shards(half(r), sharding_spec=COLUMNS), ValueError, "but the"),
        (lambda r: init_from_local_shards([], ShardedTensorMetadata()), ValueError, "one shard"),
    ],
)
def test_bad_pieces_raise_on_every_rank_and_the_group_lives_on(call, error, message):
    with pytest.raises(error, match=message):
        call(dist.get_rank())
    assert shardplug.ones(ROWS, 3).sum() == 3


@pytest.mark.ranks(2)
def test_a_tensor_of_torchs_that_each_rank_claims_whole_is_refused():
    """Torch never compares the ranks' metadata, so it lets them make one."""
    from torch.distributed._shard import sharded_tensor as api

    warnings.filterwarnings("ignore", "Please use DTensor")
    mine = api.Shard.from_tensor_and_offsets(torch.ones(2), [0], dist.get_rank())
    metadata = api.ShardedTensorMetadata([mine.metadata], torch.Size([2]))
    theirs = api.ShardedTensor._init_from_local_shards_and_global_metadata([mine], metadata)
    with pytest.raises(MismatchError, match="the shards"):
        shardplug.from_torch_sharded(theirs)

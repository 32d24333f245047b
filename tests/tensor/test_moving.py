import itertools

import pytest
import torch
import torch.distributed as dist

import shardplug
from shardplug import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    Shard,
    ShardMetadata,
    count_collectives,
    from_local,
    full_tensor,
    reshard,
    shard_tensor,
)
from shardplug.errors import MismatchError
from shardplug.testing import assert_collectives, assert_equals_dense, sample_specs

ROWS, COLUMNS = ChunkShardingSpec(0, [0, 1]), ChunkShardingSpec(1, [0, 1])
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float64, torch.complex128),
]


@pytest.mark.ranks(1, 2, 3, 4)
def test_every_layout_moves_to_every_other():
    dense, weights = torch.randn(5, 4), torch.randn(5, 4)
    for one, other in itertools.product(sample_specs(dense.shape).values(), repeat=2):
        x = shard_tensor(dense.requires_grad_(), one, src_rank=None)
        y = reshard(x, other)
        assert y.sharding_spec() is other or y.sharding_spec() == other
        for shard in y.local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.tensor.shape
            assert torch.equal(shard.tensor, dense[top : top + height, left : left + width])
        y.backward(weights)
        assert torch.equal(full_tensor(x.grad), weights)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_bit_for_bit(dtype):
    bits = torch.randint(2 if dtype is torch.bool else 256, (5, 4 * dtype.itemsize)).byte()
    dense = bits.view(dtype)
    source = dense if dist.get_rank() == 2 else dense.to("meta")
    x = reshard(shard_tensor(source, ROWS, src_rank=2), ChunkShardingSpec(1, [2, 0, 2]))
    assert torch.equal(full_tensor(x).view(torch.uint8), bits)
    out = torch.empty_like(dense) if dist.get_rank() == 1 else None
    assert x.gather(1, out) is out
    assert out is None or torch.equal(out.view(torch.uint8), bits)


@pytest.mark.ranks(2)
def test_only_pieces_that_change_owner_are_sent():
    x = shardplug.ones(ROWS, 100, 10)
    shifted = EnumerableShardingSpec(
        [ShardMetadata([0, 0], [49, 10], 0), ShardMetadata([49, 0], [51, 10], 1)]
    )
    for spec, elements in [(shifted, [10, 0]), (COLUMNS, [250, 250])]:
        with count_collectives() as count:
            reshard(x, spec)
        assert (count.calls, count.bytes) == (1, 4 * elements[dist.get_rank()])
    with assert_collectives(0):
        copy = reshard(x, ChunkShardingSpec(0, [0, 0, 1, 1]))
    copy.zero_()
    assert x.sum() == 1000


@pytest.mark.ranks(3)
def test_from_local_takes_unequal_and_empty_pieces():
    rank = dist.get_rank()
    assert from_local(torch.tensor([[0], [1, 2, 3, 4], []][rank]), 0).tolist() == [0, 1, 2, 3, 4]
    piece = torch.ones(2, rank, requires_grad=rank == 2)
    x = from_local(piece, -1)
    (x * x.sum()).sum().backward()
    assert rank != 2 or piece.grad.eq(12).all()


@pytest.mark.ranks(2)
def test_factories():
    assert shardplug.zeros(ROWS, (3, 1), dtype=torch.int8).tolist() == [[0]] * 3
    assert shardplug.full(COLUMNS, (1, 3), 7).tolist() == [[7] * 3]
    x = shardplug.empty(ROWS, 3, 2, 4, 4, memory_format=torch.channels_last, requires_grad=True)
    assert (x.is_leaf, x.stride()) == (True, (32, 1, 8, 2))
    assert x.metadata().tensor_properties.requires_grad
    assert x.sharding_spec() == ROWS == (x + 1).sum(1).sharding_spec()


@pytest.mark.ranks(3)
def test_a_tensor_from_local_shards():
    dense, rank = torch.arange(16).view(4, 4), dist.get_rank()
    corners = [[(0, 0), (2, 2)], [(2, 0), (0, 2)], []][rank]
    shards = [
        Shard.from_tensor_and_offsets(dense[i : i + 2, j : j + 2], [i, j], rank) for i, j in corners
    ]
    assert torch.equal(shardplug.init_from_local_shards(shards, 4, 4), dense)
    with pytest.raises(ValueError, match="gap"):
        shardplug.init_from_local_shards(shards[:1], 4, 4)


@pytest.mark.ranks(2)
def test_resharding_in_place_keeps_the_parameter_and_its_gradient():
    p = torch.nn.Parameter(shard_tensor(torch.arange(6.0).view(3, 2), ROWS))
    (p * p).sum().backward()
    stale = p.sum()
    p.register_hook(print).remove()
    assert p.reshard(COLUMNS) is p
    assert isinstance(p, torch.nn.Parameter)
    assert p.local_tensor().shape == p.grad.local_tensor().shape == (3, 1)
    p.register_hook(torch.neg)
    p.sum().backward()
    assert torch.equal(p.grad, 2 * p - 1)
    with pytest.raises(RuntimeError, match="resharded in place"):
        stale.backward()


@pytest.mark.ranks(2)
def test_gather_is_also_torchs_op():
    index = torch.tensor([[1, 0], [0, 0], [1, 1]])
    assert_equals_dense(lambda x: x.gather(1, index), torch.randn(3, 2))
    assert_equals_dense(lambda x: x.gather(0, index), torch.arange(6).view(3, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: shard_tensor(torch.ones(4, 2 + r), ROWS), MismatchError, r"rank 1 has \[4, 3\]"),
        (lambda r: shard_tensor(torch.ones(4).to(DTYPES[r]), ROWS), MismatchError, "dtype"),
        (lambda r: shard_tensor(torch.ones(4, 4), [ROWS, COLUMNS][r]), MismatchError, "the spec"),
        (lambda r: shard_tensor(torch.ones(4), ROWS, src_rank=r), MismatchError, "src_rank"),
        (lambda r: shard_tensor(torch.ones(4), ROWS, src_rank=2), ValueError, "0 to 1"),
        (lambda r: shard_tensor([torch.ones(4), None][r], ROWS), TypeError, "needs a tensor"),
        (lambda r: shard_tensor(torch.ones(4), [ROWS, COLUMNS][r]), ValueError, "sharding dim"),
        (lambda r: shardplug.ones(ChunkShardingSpec(0, ["rank:1/cuda:9"]), 2), ValueError, "cuda"),
        (lambda r: reshard(shardplug.ones(ROWS, 4, 4), [ROWS, COLUMNS][r]), MismatchError, "spec"),
        (lambda r: from_local(torch.ones(2, 2 + r), 0), MismatchError, r"shape \[2, 3\]"),
        (lambda r: from_local(torch.ones(2, 2), r), MismatchError, "dim 1"),
        (lambda r: shardplug.full(ROWS, [2], r), MismatchError, "fill_value"),
        (
            lambda r: shardplug.ones(ROWS, 2).gather(0, None if r else torch.ones(3)),
            ValueError,
            "out",
        ),
    ],
)
def test_bad_input_raises_on_every_rank_and_the_group_lives_on(call, error, message):
    with pytest.raises(error, match=message):
        call(dist.get_rank())
    assert shardplug.ones(ROWS, 3).sum() == 3


@pytest.mark.ranks(3)
def test_subgroups_work_and_do_not_mix():
    pair = dist.new_group([1, 2])
    spec = ChunkShardingSpec(0, [2, 1])
    everywhere = shardplug.ones(spec, 4, 2)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="not a member"):
            shardplug.ones(spec, 4, 2, process_group=pair)
        return
    x = shard_tensor(torch.full((4, 2), dist.get_rank()), spec, src_rank=1, process_group=pair)
    assert x.sum() == 16
    assert_equals_dense(torch.matmul, torch.randn(3, 4), torch.randn(4, 2), process_group=pair)
    for mix in (torch.add, lambda a, b: torch.cat([a, b]), lambda a, b: a.sum(0) + b.sum(0)):
        with pytest.raises(ValueError, match="different process groups"):
            mix(x, everywhere)


@pytest.mark.ranks(1, 2)
def test_gather_tells_an_integer_destination_from_an_index(world_size):
    x = shardplug.ones(ChunkShardingSpec(0, range(world_size)), 3)
    first = torch.distributed.get_rank() == 0
    out = torch.zeros(3, dtype=torch.int64) if first else None
    assert x.gather(0, out, dtype=torch.int64) is out
    assert x.gather(0, out, False, torch.int64) is out
    assert not first or out.tolist() == [1, 1, 1]
    for index in (torch.tensor([2, 0]), torch.tensor([2, 0, 1])):
        assert shardplug.full_tensor(x.int().gather(0, index)).tolist() == [1] * len(index)


@pytest.mark.ranks(2)
def test_replicated_takes_a_process_group():
    x = torch.ones(3, requires_grad=True)
    shardplug.replicated(x, torch.distributed.group.WORLD).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]

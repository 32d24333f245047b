import numpy as np
import pytest
import torch

import shardplug
from shardplug import ChunkShardingSpec, from_local
from shardplug.errors import MismatchError
from shardplug.testing import assert_collectives, assert_equals_dense

ROWS = torch.tensor([2, -1, 0])
KEYS = {
    "rows": ROWS,
    "list": [0, 2],
    "array": (slice(None), np.array([[1], [3]])),
    "neighbours": (slice(1, None), ROWS, ROWS),
    "apart": (ROWS, slice(None), ROWS),
    "beside an integer": (1, slice(None), ROWS),
    "with None": (None, ..., ROWS, None),
    "no rows": ([], 1),
    "mask": torch.tensor([True, False, True, True]),
    "mask of two dims": (slice(None), torch.arange(20).view(5, 4).t().reshape(5, 4) % 3 == 0),
    "0-dim tensor": torch.tensor(2),
    "basic": (slice(0, 3), -2),
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", KEYS)
def test_reads_and_writes(name):
    key, dense = KEYS[name], torch.randn(4, 5, 4)

    def write(x, value):
        x = x * 1
        x[key] = value
        return x

    assert_equals_dense(lambda x: x[key], dense, limit=20)
    assert_equals_dense(lambda x: write(x, 7), dense, limit=20)
    assert_equals_dense(write, dense, torch.randn_like(dense[key]), limit=20)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x[i, i],
        lambda x, i: x[x > 0],
        lambda x, i: (x > 0)[i],
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.take(i * 3),
        lambda x, i: x.index_put((i,), x[0], accumulate=True),
    ],
)
def test_sharded_indices(function):
    assert_equals_dense(function, torch.randn(4, 5), torch.tensor([3, 0, 3, 1, 2]), limit=20)


@pytest.mark.ranks(2)
def test_a_masked_write_is_local():
    x = shardplug.shard_tensor(torch.arange(5.0), ChunkShardingSpec(0, [0, 1]))
    with assert_collectives(0):
        x[x > 2] = 0
    assert x.tolist() == [0, 1, 2, 0, 0]


@pytest.mark.ranks(2)
def test_bad_indices_raise_on_every_rank_and_change_nothing():
    rank = torch.distributed.get_rank()
    x = shardplug.ones(ChunkShardingSpec(0, [0, 1]), 4)
    for index in (torch.tensor([0, 4]), from_local(torch.tensor([-5 * rank]), 0), 4):
        with pytest.raises(IndexError):
            x[index]
        with pytest.raises(IndexError):
            x[index] = 0
    for index in (torch.tensor([rank]), torch.arange(4) == rank):
        with pytest.raises(MismatchError, match="from_local"):
            x[index]
    assert x.tolist() == [1, 1, 1, 1]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.cat([a, b, a]),
        lambda a, b: torch.cat((torch.tensor([]), a, b.double()), dim=-1),
        lambda a, b: torch.stack([a, b], 1),
        lambda a, b: (torch.hstack([a, b]), torch.dstack([a, b]), torch.column_stack([a[:, 0], b])),
        lambda a, b: (a.repeat(2, 1, 3), b.tile(2), b.repeat(0, 1)),
        lambda a, b: (a.repeat_interleave(2), b.repeat_interleave(torch.tensor([2, 0, 1]), 0)),
    ],
)
def test_joining(function):
    assert_equals_dense(function, torch.randn(3, 4), torch.randn(3, 4), limit=25)


@pytest.mark.ranks(2)
def test_joining_along_the_split_dim_moves_nothing():
    x = shardplug.shard_tensor(torch.arange(3), ChunkShardingSpec(0, [0, 1]))
    with assert_collectives(0):
        joined = torch.cat([x, x + 3])
    assert joined.tolist() == [0, 1, 2, 3, 4, 5]

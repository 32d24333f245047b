"""The same checks on each kind of device. All ranks share the first card."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, reshard, shard_module
from shardplug.testing import assert_equals_dense

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def check(device, group=None):
    places = [f"rank:{rank}/{device}" for rank in range(dist.get_world_size())]
    rows, columns = ChunkShardingSpec(0, places), ChunkShardingSpec(1, places)
    whole = torch.arange(15).view(5, 3)
    x = reshard(shardplug.shard_tensor(whole, rows, process_group=group), columns)
    assert x.device == x.local_shards()[0].metadata.placement.device() == torch.device(device)
    assert torch.equal(full_tensor(x).cpu(), whole)
    assert torch.equal(x.cpu(), whole)

    drawn = []
    for spec in (rows, columns):
        torch.manual_seed(0)
        drawn.append(full_tensor(shardplug.randn(spec, 5, 3, process_group=group)))
    assert torch.equal(*drawn)

    ids = torch.tensor([[4, 0], [1, 1], [2, 3]], device=device)
    for function in (
        lambda a, b: F.linear(a, b).softmax(0).cumsum(1).amax(0),
        lambda a, b: F.embedding(ids, a).sum() + F.embedding_bag(ids, b, mode="max"),
        lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]).reshape(3, 5),
        lambda a, b: F.cross_entropy(a.t(), ids[:, 0]) + b[ids],
    ):
        inputs = (torch.randn(5, 3, device=device, dtype=torch.float64) for _ in range(2))
        assert_equals_dense(function, *inputs, limit=8, process_group=group)

    dense = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 3)).to(device)
    plan = ShardingPlan({"0.*": rows, "2.weight": columns})
    sharded = shard_module(copy.deepcopy(dense), plan, process_group=group)
    batch = torch.randn(4, 3, device=device)
    for model in (dense, sharded):
        model(batch).pow(2).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.AdamW(model.parameters(), fused=True).step()
    torch.testing.assert_close(sharded(batch), dense(batch))


@pytest.mark.ranks(3, env={"SHARDPLUG_DISABLE": "shm"})
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_cuda)])
def test_gloo(device):
    check(device)


@needs_cuda
@pytest.mark.ranks(1)
def test_nccl():
    check("cuda:0", dist.new_group(backend="nccl"))

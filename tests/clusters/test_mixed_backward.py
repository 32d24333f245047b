"""Backward passes with sharded work both on the host and on a device."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor


class Recommender(nn.Module):
    """Tables and their layers are on the host. The layers beside them are on the device."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(7, 4) for _ in range(3))
        self.on_host = nn.ModuleList(block() for _ in range(3))
        self.on_device = nn.ModuleList(block().to("sim") for _ in range(3))

    def forward(self, ids, x, call):
        total = 0
        for table, on_host, on_device in zip(*self.children(), strict=True):
            x = call(on_device, x)
            total = total + x * call(on_host, table(ids)).to("sim")
        return total.pow(2).sum()


def block():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


class Senders(shardplug.Observer):
    def __init__(self):
        super().__init__()
        self.threads = set()

    def collective(self, group, kind, sent):
        self.threads.add(threading.current_thread())


@pytest.mark.ranks(3, device="sim", cpu_backend=(True, False))
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_gradients_equal_dense_and_one_thread_sends_them(reentrant):
    def call(layer, x):
        return layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)

    rows, columns = (ChunkShardingSpec(dim, range(dist.get_world_size())) for dim in (0, 1))
    plan = {"tables.*.weight": rows, "*.*.0.*": rows, "*.*.2.weight": columns}
    dense = Recommender()
    sharded = shardplug.shard_module(copy.deepcopy(dense), ShardingPlan(plan))
    ids, x = torch.tensor([6, 0, 3]), torch.randn(3, 4).to("sim").requires_grad_()
    dense(ids, x, call).backward()
    loss = sharded(ids, x, call)
    with Senders() as senders:
        loss.backward()
    assert senders.threads == {threading.current_thread()}
    for ours, theirs in zip(sharded.parameters(), dense.parameters(), strict=True):
        assert ours.device == theirs.device
        torch.testing.assert_close(full_tensor(ours.grad).cpu(), theirs.grad.cpu())

"""Embedding tables on the device, each rank with a batch of its own."""

import copy

import pytest
import torch
import torch.distributed as dist
from tests.devices.hardware import on_ranks
from tests.recsys import helpers
from torch import nn

import shardplug
from shardplug_recsys import EmbeddingBagSharder

pytestmark = on_ranks()


@pytest.mark.parametrize(
    ("kind", "rule"), list(zip(helpers.KINDS, helpers.RULES[::-1], strict=True))
)
def test_a_step_and_a_checkpoint(device, kind, rule, tmp_path):
    dense = helpers.mixed().to(device)
    tables = helpers.sharded(dense, placement=kind, **helpers.options_for(rule))
    samples = [3 + rank for rank in range(dist.get_world_size())]
    helpers.train_step(tables, dense, helpers.stock_optimizer(dense, rule), samples)
    shardplug.save({"tables": tables}, tmp_path)
    shardplug.load({"tables": (loaded := helpers.sharded(helpers.mixed().to(device)))}, tmp_path)
    helpers.assert_same_tables(loaded, dense)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.top = helpers.mixed(), nn.LazyLinear(1)
        self(helpers.random_batch(self.tables, 1))

    def forward(self, batch):
        return self.top(self.tables(batch)).sigmoid().mean()


def test_under_distributed_data_parallel(device):
    dense, plan = Recommender(), shardplug.ShardingPlan({"tables": EmbeddingBagSharder()})
    model = shardplug.shard_module(copy.deepcopy(dense), plan).to(device)
    dense.to(device)
    batches = [helpers.random_batch(dense.tables, 3) for _ in range(dist.get_world_size())]
    replica = nn.parallel.DistributedDataParallel(model)
    replica(batches[dist.get_rank()]).backward()
    torch.stack(list(map(dense, batches))).mean().backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        helpers.assert_close(ours.grad, theirs.grad)

"""Data parallelism: each rank works on a part of the batch."""

from torch import nn

import shardplug
from shardplug import Sharder, ShardingPlan
from shardplug_parallel.inputs import cut_inputs


class Data(Sharder):
    """Cuts a root's inputs on dim 0. Its parameters stay as they are."""

    name = "data"

    def shard(self, module: nn.Module) -> nn.Module:
        group = shardplug.group_of(self.process_group)
        shardplug.shard_module(module, ShardingPlan({}), self.src_rank, group)
        cut_inputs(module, 0, group)
        return module

"""Checks an installed shardplug and example plugin on two ranks. The argument is the transport."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import shardplug
import shardplug_example

assert Path(shardplug.__file__).is_relative_to(sys.prefix), shardplug.__file__
assert Path(shardplug.__file__).with_name("py.typed").exists()
group = shardplug.group_of()
assert (group.size, group.transport.name) == (2, sys.argv[1]), group

torch.manual_seed(0)
dense = nn.Sequential(nn.Linear(3, 9), nn.Linear(9, 5), nn.GELU(), nn.Linear(5, 2))
rows, columns = (shardplug.ChunkShardingSpec(dim, [0, 1]) for dim in (0, 1))
plan = shardplug.ShardingPlan({"0": "dealt-linear", "1.weight": rows, "3.weight": columns})
sharded = shardplug.shard_module(copy.deepcopy(dense), plan)
assert isinstance(sharded[0].weight.sharding_spec(), shardplug_example.DealtRows)
x = torch.randn(4, 3)
torch.testing.assert_close(shardplug.full_tensor(sharded(x)), dense(x))
print(f"rank {group.rank} equals dense, on {group.transport.name}")

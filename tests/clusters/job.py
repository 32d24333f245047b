"""A rank of a job that joins twice, saves before it has joined, and trains beside dense."""

import copy
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import shardplug

device = os.environ.get("DEVICE", "cpu")
if device == "sim":
    shardplug.testing.sim.install()

launcher = shardplug.find_job().launcher
shardplug.save({"step": 7}, sys.argv[1])
assert dist.is_initialized()
dist.barrier()
dist.destroy_process_group()

shardplug.init()
torch.manual_seed(0)
dense, batch = nn.Linear(4, 5).to(device), torch.randn(3, 4).to(device)
rows = shardplug.ChunkShardingSpec(0, range(dist.get_world_size()))
model = shardplug.shard_module(copy.deepcopy(dense), shardplug.ShardingPlan({"weight": rows}))
for each in (dense, model):
    each(batch).pow(2).sum().backward()
assert torch.allclose(shardplug.full_tensor(model.weight.grad), dense.weight.grad, atol=1e-5)
names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
place = [
    launcher,
    dist.get_backend(),
    dist.get_rank(),
    dist.get_world_size(),
    *map(os.environ.get, names),
]
os.write(1, f"{json.dumps(place)}\n".encode())
